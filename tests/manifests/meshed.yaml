# Two webhooks: one on the port that firewalls admit, and one in a mesh, whose pods label themselves at run time.
apiVersion: v1
kind: Service
metadata: {name: issuer, namespace: default}
spec: {selector: {app: issuer}, ports: [{port: 443, targetPort: 10250}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: issuer, namespace: default}
spec:
  selector: {matchLabels: {app: issuer}}
  template:
    metadata: {labels: {app: issuer}}
    spec:
      containers:
      - name: issuer
        image: issuer:1
        args: [--service-port=10250, --secure-port, "10250", --ca-secret-name=issuer-root]
        ports: [{containerPort: 10250, hostPort: 10250}]
        livenessProbe: {tcpSocket: {port: 10250}}
        volumeMounts: [{name: tls, mountPath: /tls}]
      volumes: [{name: tls, secret: {secretName: issuer-tls}}]
---
apiVersion: v1
kind: Service
metadata: {name: storage, namespace: default}
spec: {selector: {role: admission}, ports: [{port: 443, targetPort: admission}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: manager, namespace: default}
spec:
  selector: {matchLabels: {app: manager}}
  template:
    metadata:
      labels: {app: manager}
      annotations: {traffic.sidecar.istio.io/excludeInboundPorts: "80, 9500-9502"}
    spec:
      containers:
      - name: manager
        image: manager:1
        lifecycle: null
        ports: [{name: admission, containerPort: 9502}]
        volumeMounts: [{name: grpc-tls, mountPath: /tls-files}]
      volumes: [{name: grpc-tls, secret: {secretName: grpc-tls, optional: true}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: admission, namespace: default}
spec: {podSelector: {matchLabels: {role: admission}}, ingress: [{ports: [{port: 9502}]}]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: both}
webhooks:
- name: issuer.example.test
  failurePolicy: Ignore
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: issuer, path: /mutate}}
- name: quick.example.test
  failurePolicy: Ignore
  timeoutSeconds: 4
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: issuer, path: /quick}}
- name: storage.example.test
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: storage, path: /mutate}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: both}
webhooks:
- name: validate.example.test
  failurePolicy: Ignore
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: issuer, path: /validate}}
