# inject adds no label to a pod, so this finds failopen by the names of its admin ports.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: failopen
spec:
  namespaceSelector:
    any: true
  selector: {}
  podMetricsEndpoints:
  - port: failopen-admin
  # The second sidecar of a pod that has two webhook ports.
  - port: failopen-adm-2
