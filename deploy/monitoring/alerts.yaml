# Without the Prometheus operator, what stands under `spec` is a rule file.
#
# Each runbook_url starts with docs/runbooks.md. docs/metrics.md shows how to put your own address for that page there.
#
# A pod that meets faults before its first scrape, or on its first call to a path, never exports a zero for them. So
# where `increase` has nothing to go by, a counter that is new and above zero counts too.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: failopen
spec:
  groups:
  - name: failopen
    rules:
    - alert: FailopenIntervening
      expr: |
        sum by (namespace, path, reason) (
          increase(failopen_requests_total{reason=~"patch_.*|error_code|http_error|bad_envelope|unreachable|hangup|timeout"}[15m]) > 0
          or (failopen_requests_total{reason=~"patch_.*|error_code|http_error|bad_envelope|unreachable|hangup|timeout"} > 0
              unless failopen_requests_total offset 15m)
        )
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: A webhook sends bad patches or fails its calls, and objects may be admitted without its mutation.
        runbook_url: docs/runbooks.md#failopenintervening
    # It has no `for`, since one such patch can make a ReplicaSet every few hundred milliseconds.
    - alert: FailopenHazard
      expr: |
        sum by (namespace, path, hazard) (
          increase(failopen_hazards_total[15m]) > 0
          or (failopen_hazards_total > 0 unless failopen_hazards_total offset 15m)
        )
      labels:
        severity: warning
      annotations:
        summary: A webhook sends patches that do harm once they are accepted, or that need a later webhook.
        runbook_url: docs/runbooks.md#failopenhazard
    # A sidecar that has gone exports nothing, so this compares the workloads that have one with those of the last day.
    # A workload's name is its pod's, less what a ReplicaSet, a DaemonSet or a StatefulSet appends.
    - alert: FailopenCoverEnded
      expr: |
        group by (namespace, workload) (
          label_replace(last_over_time(failopen_build_info[1d]), "workload", "$1", "pod",
            "(.+?)((-[b-df-hj-np-tv-z2-9]{1,10})?-?[b-df-hj-np-tv-z2-9]{5}|-[0-9]+)")
        ) unless group by (namespace, workload) (
          label_replace(failopen_build_info, "workload", "$1", "pod",
            "(.+?)((-[b-df-hj-np-tv-z2-9]{1,10})?-?[b-df-hj-np-tv-z2-9]{5}|-[0-9]+)")
        )
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: A webhook that had failopen no longer has it in any pod.
        runbook_url: docs/runbooks.md#failopencoverended
    - alert: FailopenPassingUnjudged
      expr: |
        sum by (namespace, reason) (
          increase(failopen_requests_total{reason=~"too_large|buffer_full|check_limit|internal"}[15m]) > 0
          or (failopen_requests_total{reason=~"too_large|buffer_full|check_limit|internal"} > 0
              unless failopen_requests_total offset 15m)
        )
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: Requests pass failopen unjudged, because of one of its limits.
        runbook_url: docs/runbooks.md#failopenpassingunjudged
    - alert: FailopenStuckSplicing
      expr: max by (namespace, pod) (failopen_splicing) == 1
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: failopen does not have the webhook's certificate, and checks nothing.
        runbook_url: docs/runbooks.md#failopenstucksplicing
    - alert: FailopenSplicing
      expr: sum by (namespace, pod, cause) (failopen_open_splices > 0 or increase(failopen_spliced_connections_total[5m]) > 0)
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: failopen keeps passing connections to the webhook unjudged.
        runbook_url: docs/runbooks.md#failopensplicing
    - alert: FailopenCertificateRefused
      expr: sum by (namespace, pod) (increase(failopen_certificate_refusals_total[5m])) > 0
      for: 2m
      labels:
        severity: critical
      annotations:
        summary: Callers refuse the certificate that failopen serves, so their calls fail.
        runbook_url: docs/runbooks.md#failopencertificaterefused
    # Webhooks renew with a tenth of the lifetime left, or more.
    - alert: FailopenCertificateExpiring
      expr: |
        min by (namespace, pod) (
          (failopen_certificate_expiry_timestamp_seconds > 0) - time()
          < (failopen_certificate_expiry_timestamp_seconds - failopen_certificate_start_timestamp_seconds) / 20
        )
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: The certificate that failopen serves has under a twentieth of its lifetime left.
        runbook_url: docs/runbooks.md#failopencertificateexpiring
    - alert: FailopenRulesFileUnusable
      expr: max by (namespace, pod) (failopen_rules_file_unusable) == 1
      for: 2m
      labels:
        severity: warning
      annotations:
        summary: A change to the rules file has not taken effect.
        runbook_url: docs/runbooks.md#failopenrulesfileunusable
  # These go by the apiserver's own metrics, so they hold for any webhook, with or without failopen, and while it is down.
  #
  # The apiserver exports no counter until it has counted something. So here too a new one counts, except in the first
  # minutes in which Prometheus scrapes an apiserver that is older, when every counter seems new.
  - name: admission-webhooks
    rules:
    - alert: WebhookFailingOpen
      expr: |
        sum by (name, type) (
          increase(apiserver_admission_webhook_fail_open_count[15m]) > 0
          or (apiserver_admission_webhook_fail_open_count > 0
              unless apiserver_admission_webhook_fail_open_count offset 15m
              unless on (job, instance) (process_start_time_seconds < time() - 900 unless process_start_time_seconds offset 15m))
        )
      labels:
        severity: warning
      annotations:
        summary: Calls to an Ignore hook fail, and requests go on without its webhook.
        runbook_url: docs/runbooks.md#webhookfailingopen
    - alert: WebhookFailingClosed
      expr: |
        sum by (name, type) (
          increase(apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error"}[15m]) > 0
          or (apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error"} > 0
              unless apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error"} offset 15m
              unless on (job, instance) (process_start_time_seconds < time() - 900 unless process_start_time_seconds offset 15m))
        )
      labels:
        severity: warning
      annotations:
        summary: Calls to a Fail hook fail, and requests are refused.
        runbook_url: docs/runbooks.md#webhookfailingclosed
    - alert: WebhookPatchBlocking
      expr: |
        sum by (name, type) (
          increase(apiserver_admission_webhook_rejection_count{error_type="apiserver_internal_error",type="admit"}[15m]) > 0
          or (apiserver_admission_webhook_rejection_count{error_type="apiserver_internal_error",type="admit"} > 0
              unless apiserver_admission_webhook_rejection_count{error_type="apiserver_internal_error",type="admit"} offset 15m
              unless on (job, instance) (process_start_time_seconds < time() - 900 unless process_start_time_seconds offset 15m))
        )
      labels:
        severity: warning
      annotations:
        summary: A webhook's patches cannot be applied, and requests are refused whatever its failurePolicy.
        runbook_url: docs/runbooks.md#webhookpatchblocking
    # Kubernetes' own objective for a whole write is one second.
    - alert: WebhookSlow
      expr: |
        histogram_quantile(0.9,
          sum by (name, type, le) (rate(apiserver_admission_webhook_admission_duration_seconds_bucket[15m]))
        ) > 1
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: Over a tenth of a hook's calls take more than a second.
        runbook_url: docs/runbooks.md#webhookslow
