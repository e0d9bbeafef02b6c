# What `failopen missed --restart` needs beside the role failopen-missed.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: failopen-missed-restart
  labels:
    app.kubernetes.io/name: failopen
rules:
  # An eviction heeds disruption budgets. The role cannot delete a pod in any other way.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
