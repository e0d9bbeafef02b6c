apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target:
    kind: Service
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: add
      path: /failopen
      value: {}
- patch: |
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: example-webhook
      namespace: failopen-example
      annotations:
        failopen/record: '{"version":3,"options":{"settings":{"POLICY":"Ignore"}},"sidecars":[{"name":"failopen","container":"webhook","port":9443,"listen":10250,"admin":19090,"renamed":["https","upstream"],"preStop":"absent","ignorePaths":["/mutate"],"mutatingPaths":["/mutate"],"marginPaths":["/mutate"]}],"created":["/metadata/annotations"]}'
- target:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: add
      path: /failopen
      value:
        containers-webhook-args-0: --listen=0.0.0.0:9443
        mark: false
        searches:
        - no-other-port-named-https: true
          port-9443-is-on-loopback: true
          port-10250-is-free: true
          port-19090-is-free: true
          name-failopen-admin-is-free: true
          name-upstream-is-free: true
          user-is-not-root: true
          name-failopen-is-free: true
          same-network: true
          not-on-windows: true
          no-new-probe-on-https: true
          text: true
        - no-other-port-named-https: true
          port-9443-is-on-loopback: true
          port-10250-is-free: true
          port-19090-is-free: true
          name-failopen-admin-is-free: true
          name-upstream-is-free: true
          user-is-not-root: true
          name-failopen-is-free: true
          same-network: true
          not-on-windows: true
          no-new-probe-on-https: true
          text: true
    - op: copy
      from: /spec/template/spec
      path: /failopen/searches/1/text
    - op: test
      path: /spec/template/spec/resources
      value: null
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
          value: ":10250"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19090"
        - name: FAILOPEN_STATUS
          value: loopback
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
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - mountPath: /tls
          name: tls
          readOnly: true
- target:
    kind: MutatingWebhookConfiguration
    name: failopen-example
  patch: |
    - op: add
      path: /failopen
      value:
        mark: false
        searches:
        - no-new-hook: true
          text: true
        - no-new-hook: true
          text: true
    - op: copy
      from: /webhooks
      path: /failopen/searches/1/text
replacements:
- source:
    kind: Service
    name: example-webhook
    namespace: failopen-example
    fieldPath: "spec.ports.[port=443]"
  targets:
  - select:
      kind: Service
      name: example-webhook
      namespace: failopen-example
    fieldPaths:
    - failopen.ports-443
    options:
      create: true
- source:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
    fieldPath: "spec.template.spec.volumes.[name=tls]"
  targets:
  - select:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
    fieldPaths:
    - failopen.volumes-tls
    options:
      create: true
- source:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
    fieldPath: "spec.template.spec.containers.[name=webhook]"
  targets:
  - select:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
    fieldPaths:
    - failopen.containers-webhook
    options:
      create: true
- source:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
    fieldPath: "spec.template.spec.containers.[name=webhook].ports.[name=https]"
  targets:
  - select:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
    fieldPaths:
    - failopen.containers-webhook-ports-https
    options:
      create: true
- source:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
    fieldPath: "spec.template.spec.containers.[name=webhook].volumeMounts.[name=tls]"
  targets:
  - select:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
    fieldPaths:
    - failopen.containers-webhook-volumeMounts-tls
    options:
      create: true
- source:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
    fieldPath: failopen.mark
  targets:
  - select:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
    fieldPaths:
    - 'failopen.searches.[text=^true|(\bname"?: "?https("|,|}|\s|$)(\s|\S)*){2}].no-other-port-named-https'
    - "failopen.searches.[text=^true|\\):9443\\b].port-9443-is-on-loopback"
    - "failopen.searches.[text=^true|\\b10250\\b].port-10250-is-free"
    - "failopen.searches.[text=^true|\\b19090\\b].port-19090-is-free"
    - 'failopen.searches.[text=^true|\bname"?: "?failopen-admin("|,|}|\s|$)].name-failopen-admin-is-free'
    - 'failopen.searches.[text=^true|\bname"?: "?upstream("|,|}|\s|$)].name-upstream-is-free'
    - 'failopen.searches.[text=^true|\brunAsUser"?: "?0("|,|}|\s|$)].user-is-not-root'
    - 'failopen.searches.[text=^true|\bname"?: "?failopen("|,|}|\s|$)].name-failopen-is-free'
    - 'failopen.searches.[text=^true|\bhostNetwork"?: "?true("|,|}|\s|$)].same-network'
    - 'failopen.searches.[text=^true|\b(name|os)"?: "?windows("|,|}|\s|$)].not-on-windows'
    - 'failopen.searches.[text=^true|\bport"?: "?https("|,|}|\s|$)].no-new-probe-on-https'
- source:
    kind: MutatingWebhookConfiguration
    name: failopen-example
    fieldPath: "webhooks.[name=misbehave.example.test]"
  targets:
  - select:
      kind: MutatingWebhookConfiguration
      name: failopen-example
    fieldPaths:
    - failopen.webhooks-misbehave_example_test
    options:
      create: true
- source:
    kind: MutatingWebhookConfiguration
    name: failopen-example
    fieldPath: failopen.mark
  targets:
  - select:
      kind: MutatingWebhookConfiguration
      name: failopen-example
    fieldPaths:
    - "failopen.searches.[text=^true|(clientConfig(\\s|\\S)*){2}].no-new-hook"
transformers:
- |
  apiVersion: builtin
  kind: PatchTransformer
  metadata:
    name: failopen-1
  target:
    kind: Service
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: test
      path: /failopen/ports-443/port
      value: 443
    - op: test
      path: /failopen/ports-443/targetPort
      value: https
    - op: remove
      path: /failopen
- |
  apiVersion: builtin
  kind: PatchTransformer
  metadata:
    name: failopen-2
  target:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: test
      path: /failopen/searches/1/no-other-port-named-https
      value: true
    - op: test
      path: /failopen/searches/1/port-9443-is-on-loopback
      value: true
    - op: test
      path: /failopen/searches/1/port-10250-is-free
      value: true
    - op: test
      path: /failopen/searches/1/port-19090-is-free
      value: true
    - op: test
      path: /failopen/searches/1/name-failopen-admin-is-free
      value: true
    - op: test
      path: /failopen/searches/1/name-upstream-is-free
      value: true
    - op: test
      path: /failopen/searches/1/user-is-not-root
      value: true
    - op: test
      path: /failopen/searches/1/name-failopen-is-free
      value: true
    - op: test
      path: /failopen/searches/1/same-network
      value: true
    - op: test
      path: /failopen/searches/1/not-on-windows
      value: true
    - op: test
      path: /failopen/searches/1/no-new-probe-on-https
      value: true
    - op: test
      path: /failopen/containers-webhook/name
      value: webhook
    - op: test
      path: /failopen/containers-webhook-ports-https/containerPort
      value: 9443
    - op: test
      path: /failopen/volumes-tls/name
      value: tls
    - op: test
      path: /failopen/containers-webhook-volumeMounts-tls/name
      value: tls
    - op: test
      path: /failopen/containers-webhook/lifecycle
      value: null
    - op: test
      path: /failopen/containers-webhook-ports-https/name
      value: https
    - op: replace
      path: /failopen/containers-webhook-ports-https/name
      value: upstream
    - op: add
      path: /failopen/containers-webhook/lifecycle
      value: {}
    - op: add
      path: /failopen/containers-webhook/lifecycle/preStop
      value:
        httpGet:
          path: /drained
          port: 19090
- |
  apiVersion: builtin
  kind: ReplacementTransformer
  metadata:
    name: failopen-3
  replacements:
  - source:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
      fieldPath: failopen.containers-webhook
    targets:
    - select:
        kind: Deployment
        name: example-webhook
        namespace: failopen-example
      fieldPaths:
      - 'spec.template.spec.containers.[name=^("|'')?webhook("|'')?$]'
  - source:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
      fieldPath: failopen.containers-webhook-ports-https
    targets:
    - select:
        kind: Deployment
        name: example-webhook
        namespace: failopen-example
      fieldPaths:
      - 'spec.template.spec.containers.[name=^("|'')?webhook("|'')?$].ports.[name=^("|'')?https("|'')?$]'
  - source:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
      fieldPath: failopen.containers-webhook-args-0
    targets:
    - select:
        kind: Deployment
        name: example-webhook
        namespace: failopen-example
      fieldPaths:
      - 'spec.template.spec.containers.[name=^("|'')?webhook("|'')?$].args.[=^("|'')?--listen=0\x2e0\x2e0\x2e0:9443("|'')?$]'
- |
  apiVersion: builtin
  kind: PatchTransformer
  metadata:
    name: failopen-4
  target:
    kind: Deployment
    name: example-webhook
    namespace: failopen-example
  patch: |
    - op: remove
      path: /failopen
- |
  apiVersion: builtin
  kind: PatchTransformer
  metadata:
    name: failopen-5
  target:
    kind: MutatingWebhookConfiguration
    name: failopen-example
  patch: |
    - op: test
      path: /failopen/searches/1/no-new-hook
      value: true
    - op: test
      path: /failopen/webhooks-misbehave_example_test/clientConfig/service
      value:
        name: example-webhook
        namespace: failopen-example
        path: /mutate
    - op: test
      path: /failopen/webhooks-misbehave_example_test/clientConfig/url
      value: null
    - op: test
      path: /failopen/webhooks-misbehave_example_test/failurePolicy
      value: Ignore
    - op: remove
      path: /failopen
- |
  apiVersion: builtin
  kind: PatchTransformer
  metadata:
    name: failopen-6
  target:
    kind: NetworkPolicy
  patch: |
    - op: add
      path: /failopen
      value:
      - text: true
        no-new-policy-for-port-9443: none
      - text: true
        no-new-policy-for-port-9443: none
    - op: copy
      from: /spec
      path: /failopen/1/text
- |
  apiVersion: builtin
  kind: ReplacementTransformer
  metadata:
    name: failopen-7
  replacements:
  - source:
      kind: Deployment
      name: example-webhook
      namespace: failopen-example
      fieldPath: kind
    targets:
    - select:
        kind: NetworkPolicy
      reject:
      - labelSelector: app.kubernetes.io/name=failopen
      fieldPaths:
      - "failopen.[text=^true|\\b9443\\b|endPort].no-new-policy-for-port-9443"
- |
  apiVersion: builtin
  kind: PatchTransformer
  metadata:
    name: failopen-8
  target:
    kind: NetworkPolicy
  patch: |
    - op: test
      path: /failopen/1/no-new-policy-for-port-9443
      value: none
    - op: remove
      path: /failopen
