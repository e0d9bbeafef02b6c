apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: failopen-example
resources:
- certificate.yaml
- webhook.yaml
