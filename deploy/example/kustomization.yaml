# The example webhook with no cert-manager, for docs/quickstart.md. Put tls.crt and tls.key beside this file first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../kustomize/webhook
secretGenerator:
- name: example-webhook-tls
  namespace: failopen-example
  type: kubernetes.io/tls
  files: [tls.crt, tls.key]
  options:
    disableNameSuffixHash: true
replacements:
- source:
    kind: Secret
    fieldPath: data.[tls.crt]
  targets:
  - select:
      kind: MutatingWebhookConfiguration
    fieldPaths: [webhooks.0.clientConfig.caBundle]
    options:
      create: true
patches:
- target:
    group: cert-manager.io
  patch: |
    $patch: delete
    apiVersion: cert-manager.io/v1
    kind: any
    metadata: {name: any}
- target:
    kind: MutatingWebhookConfiguration
  patch: |
    - {op: remove, path: /metadata/annotations/cert-manager.io~1inject-ca-from}
# Pod Security would warn about the plain pod that the quick start runs.
- target:
    kind: Namespace
  patch: |
    - {op: remove, path: /metadata/labels}
