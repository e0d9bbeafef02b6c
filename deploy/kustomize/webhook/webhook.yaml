apiVersion: v1
kind: Namespace
metadata:
  name: failopen-example
  labels:
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: example-webhook
spec:
  selector:
    matchLabels:
      app: example-webhook
  template:
    metadata:
      labels:
        app: example-webhook
    spec:
      automountServiceAccountToken: false
      containers:
      - name: webhook
        image: failopen-example-webhook
        args: ["--listen=0.0.0.0:9443", --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key]
        ports:
        - name: https
          containerPort: 9443
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: tls
          mountPath: /tls
          readOnly: true
      volumes:
      - name: tls
        secret:
          secretName: example-webhook-tls
---
apiVersion: v1
kind: Service
metadata:
  name: example-webhook
spec:
  selector:
    app: example-webhook
  ports:
  - port: 443
    targetPort: https
---
# It is called only for new pods that have the label `misbehave`.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: failopen-example
  annotations:
    cert-manager.io/inject-ca-from: failopen-example/example-webhook
webhooks:
- name: misbehave.example.test
  admissionReviewVersions: [v1]
  failurePolicy: Ignore
  sideEffects: None
  objectSelector:
    matchExpressions:
    - {key: misbehave, operator: Exists}
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  clientConfig:
    service:
      namespace: failopen-example
      name: example-webhook
      path: /mutate
