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
metadata:
  name: gate
  namespace: default
  annotations:
    failopen/record: '{"version":3,"options":{"mark":true},"sidecars":[{"name":"failopen","container":"gate","port":9443,"listen":19443,"admin":19090,"renamed":["pods","upstream"],"preStop":"absent","service":"default/gate:443","ignorePaths":["/pods"],"mutatingPaths":["/pods"],"marginPaths":["/pods"]},{"name":"failopen-2","container":"gate","port":9444,"listen":19444,"admin":19091,"renamed":["claims","upstream-2"],"preStop":"present","service":"default/gate:444","tlsSecret":{"name":"claims-tls","keys":["cert","key"]}}],"volumes":["failopen-tls","failopen-tls-2"],"raised":[{"field":"requests","resource":"cpu","from":1,"to":"1025m"},{"field":"limits","resource":"memory","from":"1Gi","to":"1184Mi"},{"field":"requests","resource":"cpu","from":"1025m","to":"1050m"},{"field":"limits","resource":"memory","from":"1184Mi","to":"1344Mi"}],"created":["/spec/template/spec/volumes","/metadata/annotations"]}'
spec:
  selector: {matchLabels: {app: gate}}
  template:
    metadata: {labels: {app: gate}}
    spec:
      hostNetwork: true
      resources:
        requests:
          cpu: "1050m"
        limits:
          memory: "1344Mi"
      containers:
      - name: gate
        image: gate:1
        args: [--webhook-secret-name=gate-tls]
        ports:
        - name: upstream
          containerPort: 9443
        - name: upstream-2
          containerPort: 9444
        lifecycle:
          preStop:
            httpGet:
              path: /drained
              port: 19091
              host: "127.0.0.1"
      - name: failopen
        image: failopen:1
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9443
        - name: FAILOPEN_TLS_DIR
          value: /etc/failopen/tls
        - name: FAILOPEN_LISTEN_ADDR
          value: ":19443"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19090"
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "2s"
        - name: FAILOPEN_SHUTDOWN_TIMEOUT
          value: "25s"
        - name: FAILOPEN_KUBECONFIG
          value: in-cluster
        - name: FAILOPEN_SERVICE
          value: default/gate:443
        - name: FAILOPEN_POLICY
          value: Inherit
        - name: FAILOPEN_RULES
          value: '[{"paths":["/pods"],"policy":"Inherit","timeoutMargin":"1250ms","mark":true}]'
        ports:
        - name: pods
          containerPort: 19443
          protocol: TCP
        - name: failopen-admin
          containerPort: 19090
          protocol: TCP
        readinessProbe:
          httpGet:
            path: /readyz
            port: 19090
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 6
        livenessProbe:
          httpGet:
            path: /livez
            port: 19090
          periodSeconds: 10
          timeoutSeconds: 3
          failureThreshold: 6
        resources:
          requests:
            cpu: "25m"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
        volumeMounts:
        - name: failopen-tls
          mountPath: /etc/failopen/tls
          readOnly: true
      - name: failopen-2
        image: failopen:1
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9444
        - name: FAILOPEN_TLS_CERT
          value: /etc/failopen/tls/cert
        - name: FAILOPEN_TLS_KEY
          value: /etc/failopen/tls/key
        - name: FAILOPEN_LISTEN_ADDR
          value: ":19444"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19091"
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "2s"
        - name: FAILOPEN_SHUTDOWN_TIMEOUT
          value: "25s"
        - name: FAILOPEN_SHUTDOWN_AFTER
          value: "19090"
        - name: FAILOPEN_KUBECONFIG
          value: in-cluster
        - name: FAILOPEN_SERVICE
          value: default/gate:444
        - name: FAILOPEN_POLICY
          value: Inherit
        ports:
        - name: claims
          containerPort: 19444
          protocol: TCP
        - name: failopen-adm-2
          containerPort: 19091
          protocol: TCP
        readinessProbe:
          httpGet:
            path: /readyz
            port: 19091
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 6
        livenessProbe:
          httpGet:
            path: /livez
            port: 19091
          periodSeconds: 10
          timeoutSeconds: 3
          failureThreshold: 6
        resources:
          requests:
            cpu: "25m"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
        volumeMounts:
        - name: failopen-tls-2
          mountPath: /etc/failopen/tls
          readOnly: true
      volumes:
      - name: failopen-tls
        secret:
          secretName: gate-tls
          optional: true
      - name: failopen-tls-2
        secret:
          secretName: claims-tls
          optional: true
          items:
          - key: cert
            path: cert
          - key: key
            path: key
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: failopen-default-gate
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":3,"generatedFor":"default/gate","created":["/metadata/annotations"]}'
rules:
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  - validatingwebhookconfigurations
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: failopen-default-gate
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":3,"generatedFor":"default/gate","created":["/metadata/annotations"]}'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: failopen-default-gate
subjects:
- kind: ServiceAccount
  namespace: default
  name: default
