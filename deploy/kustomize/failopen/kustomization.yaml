apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target:
    kind: Service
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: test
      path: /spec/ports/0/targetPort
      value: https
- target:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: test
      path: /spec/template/spec/containers/0/name
      value: webhook
    - op: test
      path: /spec/template/spec/containers/0/ports/0/containerPort
      value: 9443
    - op: test
      path: /spec/template/spec/containers/0/args/0
      value: --listen=0.0.0.0:9443
    - op: test
      path: /spec/template/spec/containers/0/ports/0/name
      value: https
    - op: replace
      path: /spec/template/spec/containers/0/ports/0/name
      value: upstream
    - op: test
      path: /spec/template/spec/containers/0/lifecycle
      value: null
    - op: add
      path: /spec/template/spec/containers/0/lifecycle
      value:
        preStop:
          httpGet:
            path: /drained
            port: 19090
    - op: add
      path: /spec/template/spec/containers/-
      value:
        name: failopen
        image: failopen
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9443
        - name: FAILOPEN_TLS_DIR
          value: /tls
        - name: FAILOPEN_LISTEN_ADDR
          value: ":19443"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19090"
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "2s"
        - name: FAILOPEN_SHUTDOWN_TIMEOUT
          value: "25s"
        - name: FAILOPEN_POLICY
          value: Inherit
        - name: FAILOPEN_RULES
          value: '[{"paths":["/mutate"],"policy":"Ignore"}]'
        ports:
        - name: https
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
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - mountPath: /tls
          name: tls
          readOnly: true
- target:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
  patch: |
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: example-webhook
      annotations:
        failopen/record: '{"version":3,"options":{"settings":{"POLICY":"Ignore"}},"sidecars":[{"name":"failopen","container":"webhook","port":9443,"listen":19443,"admin":19090,"renamed":["https","upstream"],"preStop":"absent","ignorePaths":["/mutate"],"mutatingPaths":["/mutate"],"marginPaths":["/mutate"]}],"created":["/metadata/annotations"]}'
