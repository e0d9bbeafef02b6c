# release/build makes both images from binaries that it has compiled, so nothing is pulled and nothing runs here.

FROM scratch AS failopen
COPY failopen LICENSE THIRD-PARTY-NOTICES /
# So that `kubectl exec … -- failopen status` finds it.
ENV PATH=/
USER 65532:65532
EXPOSE 19443 19090
ENTRYPOINT ["/failopen"]

FROM scratch AS failopen-example-webhook
COPY webhook LICENSE THIRD-PARTY-NOTICES /
USER 65532:65532
ENTRYPOINT ["/webhook"]
