apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: example-webhook
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: example-webhook
spec:
  secretName: example-webhook-tls
  dnsNames: [example-webhook.failopen-example.svc]
  issuerRef:
    name: example-webhook
