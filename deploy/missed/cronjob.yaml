# Runs `failopen missed --restart` every hour. It needs role.yaml and restart-role.yaml. A release fills in the image.
#
# Its account may create pods in every namespace, so it has a namespace in which nobody else should.
apiVersion: v1
kind: Namespace
metadata:
  name: failopen-missed
  labels:
    app.kubernetes.io/name: failopen
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: restart
  namespace: failopen-missed
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: failopen-missed-cronjob
  labels:
    app.kubernetes.io/name: failopen
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: failopen-missed
subjects:
  - kind: ServiceAccount
    name: restart
    namespace: failopen-missed
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: failopen-missed-restart-cronjob
  labels:
    app.kubernetes.io/name: failopen
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: failopen-missed-restart
subjects:
  - kind: ServiceAccount
    name: restart
    namespace: failopen-missed
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: restart
  namespace: failopen-missed
spec:
  schedule: "17 * * * *"
  # Two runs could each take a pod from the same workload.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A run fails if it leaves a pod or an unknown, which another try would not change. Its log has the report.
      backoffLimit: 0
      template:
        spec:
          serviceAccountName: restart
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: failopen
              image: failopen
              args: [missed, --restart, --timeout=5m]
              resources:
                requests:
                  cpu: 100m
                  memory: 128Mi
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
