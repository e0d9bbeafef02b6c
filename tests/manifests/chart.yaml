---
# What a chart renders: no namespaces, a List, and three more shapes of webhook.
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Service
  metadata: {name: injector, annotations: null}
  spec: {selector: {app: injector}, ports: [{port: 8443}]}
- apiVersion: v1
  kind: Service
  metadata: {name: injector-alias}
  spec: {selector: {app: injector}, ports: [{port: 443, targetPort: 8443}]}
# Its port is not declared, and its files are named in its arguments.
- apiVersion: apps/v1
  kind: StatefulSet
  metadata: {name: injector}
  spec:
    serviceName: injector
    selector: {matchLabels: {app: injector}}
    template:
      metadata: {labels: {app: injector}}
      spec:
        containers:
        - {name: logs, image: logs:1, args: ["--listen=:19443"]}
        - name: server
          image: injector:1
          command: [/server, -port, "8443", -tlsCertFile, /pki/serverCert.pem, -tlsKeyFile=/pki/serverKey.pem]
          lifecycle: {preStop: {exec: {command: [sh, -c, sleep 20]}}}
          securityContext: {runAsUser: 0}
          volumeMounts: [{name: pki, mountPath: /pki/}]
        volumes: [{name: pki, secret: {secretName: injector, defaultMode: 0440}}]
---
apiVersion: v1
kind: Service
metadata: {name: guard}
spec: {selector: {app: guard}, ports: [{name: metrics, port: 8080}, {name: https, port: 443, targetPort: hooks}]}
---
# It validates, and reads its Secret through the API.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: guard}
spec:
  selector: {matchLabels: {app: guard}}
  template:
    metadata: {labels: {app: guard}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
      - name: guard
        image: guard:1
        ports: [{name: hooks, containerPort: 9876}]
        livenessProbe: {httpGet: {path: /, port: 19090}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: injector}
webhooks:
- {name: a.example.test, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {service: {namespace: default, name: injector, port: 8443}}}
- {name: b.example.test, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {service: {namespace: default, name: injector-alias}}}
- {name: far.example.test, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {url: "https://far.example.test/"}}
