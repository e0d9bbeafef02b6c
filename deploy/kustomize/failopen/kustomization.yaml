apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: add
      path: /metadata/annotations
      value:
        failopen/record: '{"version":1,"options":{"settings":{"POLICY":"Ignore"}},"sidecars":[{"name":"failopen","container":"webhook","port":9443,"listen":19443,"admin":19090,"renamed":["https","upstream"],"ignorePaths":["/mutate"]}],"created":["/metadata/annotations"]}'
    - op: test
      path: /spec/template/spec/containers/0/name
      value: webhook
    - op: test
      path: /spec/template/spec/containers/0/ports/0/name
      value: https
    - op: replace
      path: /spec/template/spec/containers/0/ports/0/name
      value: upstream
    - op: add
      path: /spec/template/spec/containers/-
      value:
        name: failopen
        image: failopen
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9443
        - name: FAILOPEN_TLS_CERT
          value: /tls/tls.crt
        - name: FAILOPEN_TLS_KEY
          value: /tls/tls.key
        - name: FAILOPEN_LISTEN_ADDR
          value: ":19443"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19090"
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "5s"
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
          periodSeconds: 2
          timeoutSeconds: 3
          failureThreshold: 3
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
