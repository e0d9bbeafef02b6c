# From the root of the repository:
#   docker buildx build -f deploy/Dockerfile --platform linux/amd64,linux/arm64 -t IMAGE --push .
# Add --target example-webhook for the webhook of deploy/kustomize.

# Alpine's Rust links statically against musl, on both architectures.
FROM rust:1.95-alpine AS build
RUN apk add --no-cache build-base linux-headers
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin failopen && mkdir /out && cp target/release/failopen /out/

FROM build AS build-example
RUN cargo build --release --locked --example webhook && cp target/release/examples/webhook /out/

FROM scratch AS example-webhook
COPY --from=build-example /out/webhook /webhook
USER 65532:65532
ENTRYPOINT ["/webhook"]

FROM scratch
COPY --from=build /out/failopen /failopen
# So that `kubectl exec … -- failopen status` finds it.
ENV PATH=/
USER 65532:65532
EXPOSE 19443 19090
ENTRYPOINT ["/failopen"]
