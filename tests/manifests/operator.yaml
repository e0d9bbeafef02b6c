# An operator as kubebuilder lays one out: a numeric targetPort, a named container port, and two certificates.
apiVersion: v1
kind: Service
metadata:
  name: hook
  namespace: default
spec:
  selector:
    app: operator
  ports:
  - port: 443
    targetPort: 9443 # the webhook
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: operator
  namespace: default
spec:
  selector:
    matchLabels: &labels
      app: operator
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 10
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
      - name: manager
        image: operator:1
        args: [--metrics-cert-path=/metrics-certs, --health-probe-bind-address=:8081]
        env:
        - {name: SWITCH, value: "on"}
        - {name: UMASK, value: "0755"}
        - {name: LIMIT, value: "1e3"}
        ports:
        - name: webhook-server
          containerPort: 9443
        readinessProbe:
          tcpSocket:
            port: webhook-server
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: metrics-certs, mountPath: /metrics-certs}
        - {name: certs, mountPath: /tmp/k8s-webhook-server/serving-certs}
      volumes:
      - name: metrics-certs
        secret: {secretName: operator-metrics}
      - name: certs
        secret:
          secretName: operator-serving
          defaultMode: 0644
---
# Nothing but a comment.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: operator, namespace: default}
spec:
  podSelector: {matchExpressions: [{key: app, operator: In, values: [operator]}]}
  ingress:
  - from: [{ipBlock: {cidr: 192.0.2.0/24}}]
    ports: [{port: 9000, endPort: 9500}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: operator}
webhooks:
- name: pods.example.test
  failurePolicy: Ignore
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: hook, path: /mutate}}
- name: shared.example.test
  failurePolicy: Ignore
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: hook, path: /shared}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: operator}
webhooks:
- name: labels.example.test
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: hook, path: /shared/}}
