# Two webhooks: one on the port that firewalls admit, and one in a mesh, whose pods label themselves at run time.
apiVersion: v1
kind: Service
metadata: {name: issuer, namespace: default}
spec: {selector: {app: issuer}, ports: [{port: 443, targetPort: 10250}]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: issuer
  namespace: default
  annotations:
    failopen/record: '{"version":2,"options":{"settings":{"POLICY":"Ignore"},"pullSecrets":["pull"]},"sidecars":[{"name":"failopen","container":"issuer","port":10250,"listen":10250,"admin":19090,"moved":{"to":19443,"setting":"--secure-port","hostPort":10250},"preStop":"absent","ignorePaths":["/mutate","/quick","/validate"],"marginPaths":["/mutate"],"isNamed":true}],"volumes":["failopen-no-token"],"pullSecrets":["pull"],"created":["/spec/template/spec/imagePullSecrets","/metadata/annotations"]}'
spec:
  selector: {matchLabels: {app: issuer}}
  template:
    metadata: {labels: {app: issuer}}
    spec:
      containers:
      - name: issuer
        image: issuer:1
        args:
        - "--service-port=10250"
        - "--secure-port"
        - "19443"
        - "--ca-secret-name=issuer-root"
        ports:
        - containerPort: 19443
        livenessProbe:
          tcpSocket:
            port: 19443
        volumeMounts: [{name: tls, mountPath: /tls}]
        lifecycle:
          preStop:
            httpGet:
              path: /drained
              port: 19090
      - name: failopen
        image: failopen:1
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:19443
        - name: FAILOPEN_TLS_DIR
          value: /tls
        - name: FAILOPEN_LISTEN_ADDR
          value: ":10250"
        - name: FAILOPEN_ADMIN_ADDR
          value: ":19090"
        - name: FAILOPEN_SHUTDOWN_DELAY
          value: "2s"
        - name: FAILOPEN_SHUTDOWN_TIMEOUT
          value: "25s"
        - name: FAILOPEN_POLICY
          value: Inherit
        - name: FAILOPEN_RULES
          value: '[{"paths":["/mutate","/quick","/validate"],"policy":"Ignore"}]'
        ports:
        - name: failopen
          containerPort: 10250
          protocol: TCP
          hostPort: 10250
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
        volumeMounts:
        - name: tls
          mountPath: /tls
          readOnly: true
        - name: failopen-no-token
          mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          readOnly: true
      volumes:
      - name: tls
        secret:
          secretName: issuer-tls
      - name: failopen-no-token
        emptyDir:
          medium: Memory
      imagePullSecrets:
      - name: pull
---
apiVersion: v1
kind: Service
metadata: {name: storage, namespace: default}
spec: {selector: {role: admission}, ports: [{port: 443, targetPort: admission}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: manager
  namespace: default
  annotations:
    failopen/record: '{"version":2,"options":{"settings":{"POLICY":"Ignore"},"caSecret":"authority","pullSecrets":["pull"]},"sidecars":[{"name":"failopen","container":"manager","port":9502,"listen":19443,"admin":19090,"renamed":["admission","upstream"],"preStop":"null","meshLists":["traffic.sidecar.istio.io/excludeInboundPorts"]}],"volumes":["failopen-ca","failopen-no-token"],"pullSecrets":["pull"],"runtimeLabels":{"role":"admission"},"created":["/spec/template/spec/imagePullSecrets","/metadata/annotations"]}'
spec:
  selector: {matchLabels: {app: manager}}
  template:
    metadata:
      labels: {app: manager}
      annotations:
        traffic.sidecar.istio.io/excludeInboundPorts: "80, 9500-9502,19443"
    spec:
      containers:
      - name: manager
        image: manager:1
        lifecycle:
          preStop:
            httpGet:
              path: /drained
              port: 19090
        ports:
        - name: upstream
          containerPort: 9502
        volumeMounts: [{name: grpc-tls, mountPath: /tls-files}]
      - name: failopen
        image: failopen:1
        env:
        - name: FAILOPEN_UPSTREAM
          value: https://127.0.0.1:9502
        - name: FAILOPEN_TLS_CA_DIR
          value: /etc/failopen/ca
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
        ports:
        - name: admission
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
        volumeMounts:
        - name: failopen-ca
          mountPath: /etc/failopen/ca
          readOnly: true
        - name: failopen-no-token
          mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          readOnly: true
      volumes:
      - name: grpc-tls
        secret:
          secretName: grpc-tls
          optional: true
      - name: failopen-ca
        secret:
          secretName: authority
          optional: true
      - name: failopen-no-token
        emptyDir:
          medium: Memory
      imagePullSecrets:
      - name: pull
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: admission
  namespace: default
  annotations:
    failopen/record: '{"version":2,"ingress":[{"ports":[{"port":19443,"protocol":"TCP"}]}],"created":["/metadata/annotations"]}'
spec:
  podSelector:
    matchLabels:
      role: admission
  ingress:
  - ports:
    - port: 9502
  - ports:
    - port: 19443
      protocol: TCP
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
