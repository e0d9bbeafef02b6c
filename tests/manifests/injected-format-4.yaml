# An operator as kubebuilder lays one out: a numeric targetPort, a named container port, and two certificates.
apiVersion: v1
kind: Service
metadata:
  name: hook
  namespace: default
  annotations:
    failopen/record: '{"version":3,"targetPorts":[[443,9443]],"created":["/metadata/annotations"]}'
spec:
  selector:
    app: operator
  ports:
  - port: 443
    targetPort: webhook-server
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: operator
  namespace: default
  annotations:
    failopen/record: '{"version":4,"options":{"settings":{"EVENTS":"true"},"mark":true},"sidecars":[{"name":"failopen","container":"manager","port":9443,"listen":10250,"admin":19090,"renamed":["webhook-server","upstream"],"preStop":"absent","service":"default/hook:443","ignorePaths":["/mutate"],"mutatingPaths":["/mutate"],"marginPaths":["/mutate"],"validatingPaths":["/shared"]}],"role":"failopen.default.deployment.operator","created":["/metadata/annotations"]}'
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
        - name: upstream
          containerPort: 9443
        readinessProbe:
          tcpSocket:
            port: upstream
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: metrics-certs, mountPath: /metrics-certs}
        - {name: certs, mountPath: /tmp/k8s-webhook-server/serving-certs}
        lifecycle:
          preStop:
            httpGet:
              path: /drained
              port: 19090
      - name: failopen
        image: failopen:1
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9443
        - name: FAILOPEN_TLS_DIR
          value: /tmp/k8s-webhook-server/serving-certs
        - name: FAILOPEN_LISTEN_ADDR
          value: ":10250"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19090"
        - name: FAILOPEN_STATUS
          value: loopback
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "2s"
        - name: FAILOPEN_SHUTDOWN_TIMEOUT
          value: "9s"
        - name: FAILOPEN_KUBECONFIG
          value: in-cluster
        - name: FAILOPEN_SERVICE
          value: default/hook:443
        - name: FAILOPEN_EVENTS
          value: "true"
        - name: FAILOPEN_POLICY
          value: Inherit
        - name: FAILOPEN_RULES
          value: '[{"paths":["/mutate"],"policy":"Inherit","timeoutMargin":"1250ms","mark":true,"apiGroups":["coordination.k8s.io"],"resources":["leases"]},{"paths":["/mutate"],"policy":"Inherit","mark":true}]'
        ports:
        - name: webhook-server
          containerPort: 10250
          protocol: TCP
        - name: failopen-admin
          containerPort: 19090
          protocol: TCP
        readinessProbe:
          httpGet:
            path: /readyz
            port: 19090
          periodSeconds: 1
          timeoutSeconds: 2
          failureThreshold: 3
        livenessProbe:
          httpGet:
            path: /livez
            port: 19090
          periodSeconds: 3
          timeoutSeconds: 3
          failureThreshold: 5
          terminationGracePeriodSeconds: 1
        resources:
          requests:
            cpu: "25m"
            memory: "32Mi"
          limits:
            memory: "160Mi"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
        volumeMounts:
        - name: certs
          mountPath: /tmp/k8s-webhook-server/serving-certs
          readOnly: true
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
metadata:
  name: operator
  namespace: default
  annotations:
    failopen/record: '{"version":3,"ingress":[{"ports":[{"port":10250,"protocol":"TCP"}],"from":[{"ipBlock":{"cidr":"192.0.2.0/24"}}]}],"created":["/metadata/annotations"]}'
spec:
  podSelector: {matchExpressions: [{key: app, operator: In, values: [operator]}]}
  ingress:
  - from: [{ipBlock: {cidr: 192.0.2.0/24}}]
    ports: [{port: 9000, endPort: 9500}]
  - ports:
    - port: 10250
      protocol: TCP
    from:
    - ipBlock:
        cidr: "192.0.2.0/24"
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: failopen.default.deployment.operator
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":3,"generatedFor":"default/operator","created":["/metadata/annotations"]}'
rules:
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  - validatingwebhookconfigurations
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: failopen.default.deployment.operator
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":3,"generatedFor":"default/operator","created":["/metadata/annotations"]}'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: failopen.default.deployment.operator
subjects:
- kind: ServiceAccount
  namespace: default
  name: default
