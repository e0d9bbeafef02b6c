# Without the Prometheus operator, what stands under `spec` is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: failopen
spec:
  groups:
  - name: failopen
    rules:
    - alert: FailopenIntervening
      expr: sum by (namespace, path, reason) (rate(failopen_requests_total{outcome=~"allowed|errored|repaired"}[5m])) > 0
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: failopen keeps stepping in for a webhook. `failopen status` in its pod lists the faults.
    - alert: FailopenStuckSplicing
      expr: max by (namespace, pod) (failopen_splicing) == 1
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: failopen has no usable certificate, and checks nothing. Its log says why.
    - alert: FailopenCertificateExpiring
      expr: min by (namespace, pod) (failopen_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: The certificate that failopen serves expires within a week.
    - alert: FailopenPassingUnjudged
      expr: sum by (namespace, reason) (rate(failopen_requests_total{reason=~"too_large|buffer_full|check_limit|internal"}[10m])) > 0
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: Requests keep passing failopen unjudged, because of one of its limits.
