# What `failopen audit --live` reads. Bind it with a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: failopen-audit
  labels:
    app.kubernetes.io/name: failopen
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations, mutatingadmissionpolicies]
    verbs: [list]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces, services, pods]
    verbs: [list]
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [list]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  # Whether the apiserver may connect to a webhook's pods.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies]
    verbs: [list]
  - apiGroups: [crd.projectcalico.org]
    resources: [networkpolicies, globalnetworkpolicies]
    verbs: [list]
  # The apiserver's counts of each hook's calls.
  - nonResourceURLs: [/metrics]
    verbs: [get]
  # Whoever may list Secrets can read them all. Only those in the webhooks' namespaces are asked for, so you can move
  # this rule to a Role in each of those. Without it, only the caBundles are checked.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list]
