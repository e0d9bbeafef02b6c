# The least that `failopen missed` needs. Bind it with a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: failopen-missed
  labels:
    app.kubernetes.io/name: failopen
rules:
  # RBAC has no verb for a dry run. Whoever holds this role can create real pods, under any service account.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, create]
  # Whose each pod is, and the template that it came from.
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets, daemonsets, controllerrevisions]
    verbs: [list]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list]
  # What the apiserver itself gives a new pod, which is no webhook's doing.
  - apiGroups: [""]
    resources: [serviceaccounts, limitranges]
    verbs: [list]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list]
  # Which hooks match a pod, and whether they could answer.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces, services]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  - nonResourceURLs: [/metrics]
    verbs: [get]
