# For `promtool test rules`, beside a rules.yaml that holds the spec of alerts.yaml. See .ci/run.
rule_files: [rules.yaml]
tests:
- interval: 1m
  input_series:
  - {series: 'failopen_requests_total{namespace="a",path="/m",outcome="allowed",reason="timeout"}', values: 0+1x40}
  - {series: 'failopen_requests_total{namespace="blip",path="/m",outcome="allowed",reason="timeout"}', values: 0x20 9x20}
  - {series: 'failopen_requests_total{namespace="a",path="/m",outcome="forwarded",reason="denied"}', values: 0+9x40}
  - {series: 'failopen_requests_total{namespace="b",path="/m",outcome="forwarded",reason="too_large"}', values: 0+1x40}
  - {series: 'failopen_splicing{namespace="a",pod="stuck"}', values: 1x40}
  - {series: 'failopen_splicing{namespace="a",pod="starting"}', values: 0x24 1x15}
  - {series: 'failopen_certificate_expiry_timestamp_seconds{namespace="a",pod="stuck"}', values: 0x40}
  - {series: 'failopen_certificate_expiry_timestamp_seconds{namespace="a",pod="soon"}', values: 500000x40}
  - {series: 'failopen_certificate_expiry_timestamp_seconds{namespace="a",pod="later"}', values: 700000x40}
  alert_rule_test:
  - {eval_time: 10m, alertname: FailopenIntervening, exp_alerts: []}
  - eval_time: 30m
    alertname: FailopenIntervening
    exp_alerts:
    - exp_labels: {severity: warning, namespace: a, path: /m, reason: timeout}
      exp_annotations:
        summary: failopen keeps stepping in for a webhook. `failopen status` in its pod lists the faults.
  - eval_time: 30m
    alertname: FailopenStuckSplicing
    exp_alerts:
    - exp_labels: {severity: warning, namespace: a, pod: stuck}
      exp_annotations:
        summary: failopen has no usable certificate, and checks nothing. Its log says why.
  - eval_time: 30m
    alertname: FailopenCertificateExpiring
    exp_alerts:
    - exp_labels: {severity: warning, namespace: a, pod: soon}
      exp_annotations:
        summary: The certificate that failopen serves expires within a week.
  - eval_time: 30m
    alertname: FailopenPassingUnjudged
    exp_alerts:
    - exp_labels: {severity: warning, namespace: b, reason: too_large}
      exp_annotations:
        summary: Requests keep passing failopen unjudged, because of one of its limits.
