# An operator as kubebuilder lays one out: a numeric targetPort, a named container port, and two certificates.
apiVersion: v1
kind: Service
metadata:
  name: hook
  namespace: default
  annotations:
    failopen/record: '{"version":1,"targetPorts":[[443,9443]],"created":["/metadata/annotations"]}'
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
    failopen/record: '{"version":1,"options":{"settings":{"POLICY":"Ignore"},"port":443},"sidecars":[{"name":"failopen","container":"manager","port":9443,"listen":443,"admin":19090,"renamed":["webhook-server","upstream"],"ignorePaths":["/mutate"]}],"volumes":["failopen-no-token"],"sysctl":true,"created":["/spec/template/spec/securityContext/sysctls","/metadata/annotations"]}'
spec:
  selector:
    matchLabels: &labels
      app: operator
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
        sysctls:
        - name: net.ipv4.ip_unprivileged_port_start
          value: "443"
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
      - name: failopen
        image: failopen:1
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9443
        - name: FAILOPEN_TLS_CERT
          value: /tmp/k8s-webhook-server/serving-certs/tls.crt
        - name: FAILOPEN_TLS_KEY
          value: /tmp/k8s-webhook-server/serving-certs/tls.key
        - name: FAILOPEN_LISTEN_ADDR
          value: ":443"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19090"
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "5s"
        - name: FAILOPEN_SHUTDOWN_TIMEOUT
          value: "9s"
        - name: FAILOPEN_POLICY
          value: Inherit
        - name: FAILOPEN_RULES
          value: '[{"paths":["/mutate"],"policy":"Ignore"}]'
        ports:
        - name: webhook-server
          containerPort: 443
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
        - name: certs
          mountPath: /tmp/k8s-webhook-server/serving-certs
          readOnly: true
        - name: failopen-no-token
          mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          readOnly: true
      volumes:
      - name: metrics-certs
        secret: {secretName: operator-metrics}
      - name: certs
        secret:
          secretName: operator-serving
          defaultMode: 0644
      - name: failopen-no-token
        emptyDir:
          medium: Memory
---
# Nothing but a comment.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: operator
  namespace: default
  annotations:
    failopen/record: '{"version":1,"ingress":[{"ports":[{"port":443,"protocol":"TCP"}],"from":[{"ipBlock":{"cidr":"192.0.2.0/24"}}]}],"created":["/metadata/annotations"]}'
spec:
  podSelector: {matchExpressions: [{key: app, operator: In, values: [operator]}]}
  ingress:
  - from: [{ipBlock: {cidr: 192.0.2.0/24}}]
    ports: [{port: 9000, endPort: 9500}]
  - ports:
    - port: 443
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
# What a chart renders: no namespaces, a List, and three more shapes of webhook.
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Service
  metadata:
    name: injector
    annotations:
      failopen/record: '{"version":1,"targetPorts":[[8443,null]],"nulls":["/metadata/annotations"]}'
  spec:
    selector:
      app: injector
    ports:
    - port: 8443
      targetPort: failopen
- apiVersion: v1
  kind: Service
  metadata:
    name: injector-alias
    annotations:
      failopen/record: '{"version":1,"targetPorts":[[443,8443]],"created":["/metadata/annotations"]}'
  spec:
    selector:
      app: injector
    ports:
    - port: 443
      targetPort: failopen
# Its port is not declared, and its files are named in its arguments.
- apiVersion: apps/v1
  kind: StatefulSet
  metadata:
    name: injector
    annotations:
      failopen/record: '{"version":1,"options":{"tlsSecret":{"name":"guard-certs","keys":["cert","key"]},"native":true},"sidecars":[{"name":"failopen","container":"server","port":8443,"listen":19444,"admin":19090}],"volumes":["failopen-tls","failopen-no-token"],"created":["/spec/template/spec/initContainers","/metadata/annotations"]}'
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
        volumes:
        - name: pki
          secret:
            secretName: injector
            defaultMode: 288
        - name: failopen-tls
          secret:
            secretName: guard-certs
            optional: true
            items:
            - key: cert
              path: cert
            - key: key
              path: key
        - name: failopen-no-token
          emptyDir:
            medium: Memory
        initContainers:
        - name: failopen
          image: failopen:1
          env:
          - name: FAILOPEN_UPSTREAM
            value: https://127.0.0.1:8443
          - name: FAILOPEN_TLS_CERT
            value: /etc/failopen/tls/cert
          - name: FAILOPEN_TLS_KEY
            value: /etc/failopen/tls/key
          - name: FAILOPEN_LISTEN_ADDR
            value: ":19444"
          - name: FAILOPEN_ADMIN_ADDR
            value: ":19090"
          - name: FAILOPEN_SHUTDOWN_DELAY
            value: "1s"
          - name: FAILOPEN_SHUTDOWN_TIMEOUT
            value: "25s"
          - name: FAILOPEN_POLICY
            value: Inherit
          ports:
          - name: failopen
            containerPort: 19444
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
            runAsUser: 65532
          volumeMounts:
          - name: failopen-tls
            mountPath: /etc/failopen/tls
            readOnly: true
          - name: failopen-no-token
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true
          restartPolicy: Always
          startupProbe:
            httpGet:
              path: /livez
              port: 19090
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 60
---
apiVersion: v1
kind: Service
metadata: {name: guard}
spec: {selector: {app: guard}, ports: [{name: metrics, port: 8080}, {name: https, port: 443, targetPort: hooks}]}
---
# It validates, and reads its Secret through the API.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: guard
  annotations:
    failopen/record: '{"version":1,"options":{"tlsSecret":{"name":"guard-certs","keys":["cert","key"]},"native":true},"sidecars":[{"name":"failopen","container":"guard","port":9876,"listen":19443,"admin":19091,"renamed":["hooks","upstream"]}],"volumes":["failopen-tls"],"created":["/spec/template/spec/initContainers","/spec/template/spec/volumes","/metadata/annotations"]}'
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
        ports:
        - name: upstream
          containerPort: 9876
        livenessProbe: {httpGet: {path: /, port: 19090}}
      initContainers:
      - name: failopen
        image: failopen:1
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9876
        - name: FAILOPEN_TLS_CERT
          value: /etc/failopen/tls/cert
        - name: FAILOPEN_TLS_KEY
          value: /etc/failopen/tls/key
        - name: FAILOPEN_LISTEN_ADDR
          value: ":19443"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19091"
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "1s"
        - name: FAILOPEN_SHUTDOWN_TIMEOUT
          value: "25s"
        - name: FAILOPEN_POLICY
          value: Inherit
        ports:
        - name: hooks
          containerPort: 19443
          protocol: TCP
        - name: failopen-admin
          containerPort: 19091
          protocol: TCP
        readinessProbe:
          httpGet:
            path: /readyz
            port: 19091
          periodSeconds: 2
          timeoutSeconds: 3
          failureThreshold: 3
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
        - name: failopen-tls
          mountPath: /etc/failopen/tls
          readOnly: true
        restartPolicy: Always
        startupProbe:
          httpGet:
            path: /livez
            port: 19091
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 60
      volumes:
      - name: failopen-tls
        secret:
          secretName: guard-certs
          optional: true
          items:
          - key: cert
            path: cert
          - key: key
            path: key
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: injector}
webhooks:
- {name: a.example.test, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {service: {namespace: default, name: injector, port: 8443}}}
- {name: b.example.test, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {service: {namespace: default, name: injector-alias}}}
- {name: far.example.test, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {url: "https://far.example.test/"}}
