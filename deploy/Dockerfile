# From the root of the repository:
#   docker buildx build -f deploy/Dockerfile --platform linux/amd64,linux/arm64 -t IMAGE --push .
# Add --target example-webhook for the webhook of deploy/kustomize.

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo rustc --release --locked --bin failopen -- -C target-feature=+crt-static \
    && install -D target/release/failopen /out/failopen

FROM build AS build-example
RUN cargo rustc --release --locked --example webhook -- -C target-feature=+crt-static \
    && install -D target/release/examples/webhook /out/webhook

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
