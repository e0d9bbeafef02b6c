# For the Prometheus operator, and for Grafana's dashboard sidecar.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- pod-monitor.yaml
- alerts.yaml
configMapGenerator:
- name: failopen-dashboard
  files: [failopen.json=dashboard.json]
  options:
    disableNameSuffixHash: true
    labels:
      grafana_dashboard: "1"
