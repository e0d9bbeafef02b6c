# One container with two webhook ports, on the host's network, in a pod that states resources of its own.
apiVersion: v1
kind: Service
metadata: {name: gate, namespace: default}
spec:
  selector: {app: gate}
  ports: [{name: pods, port: 443, targetPort: pods}, {name: claims, port: 444, targetPort: claims}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gate, namespace: default}
spec:
  selector: {matchLabels: {app: gate}}
  template:
    metadata: {labels: {app: gate}}
    spec:
      hostNetwork: true
      resources: {requests: {cpu: 1}, limits: {memory: 1Gi}}
      containers:
      - name: gate
        image: gate:1
        args: [--webhook-secret-name=gate-tls]
        ports: [{name: pods, containerPort: 9443}, {name: claims, containerPort: 9444}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: gate}
webhooks:
- name: pods.example.test
  failurePolicy: Ignore
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: gate, path: /pods}}
- name: claims.example.test
  sideEffects: None
  admissionReviewVersions: [v1]
  clientConfig: {service: {namespace: default, name: gate, port: 444}}
