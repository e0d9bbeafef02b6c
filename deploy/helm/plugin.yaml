# A post-renderer for Helm 4. It needs failopen on the PATH, and passes on each --post-renderer-args.
apiVersion: v1
type: postrenderer/v1
name: failopen
version: 1.0.0
runtime: subprocess
runtimeConfig:
  platformCommand:
  - command: ${HELM_PLUGIN_DIR}/post-render
