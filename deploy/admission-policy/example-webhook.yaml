---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: failopen.failopen-example.deployment.example-webhook
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":3,"generatedFor":"failopen-example/example-webhook","created":["/metadata/annotations"]}'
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
  name: failopen.failopen-example.deployment.example-webhook
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":3,"generatedFor":"failopen-example/example-webhook","created":["/metadata/annotations"]}'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: failopen.failopen-example.deployment.example-webhook
subjects:
- kind: ServiceAccount
  namespace: failopen-example
  name: default
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: failopen.failopen-example.networkpolicy.deployment.example-webhook
  labels:
    app.kubernetes.io/name: failopen
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: failopen-example
    resourceRules:
    - apiGroups:
      - networking.k8s.io
      apiVersions:
      - v1
      scope: Namespaced
      operations:
      - CREATE
      - UPDATE
      resources:
      - networkpolicies
  variables:
  - name: labels
    expression: '{"app": "example-webhook"}'
  - name: maySelect
    expression: |
      object.spec.?podSelector.?matchLabels.orValue({}).all(key, value,
        !(key in variables.labels) || variables.labels[key] == value) &&
      object.spec.?podSelector.?matchExpressions.orValue([]).all(e,
        !(e.key in variables.labels) || e.operator == "Exists" ||
        (e.operator != "DoesNotExist" && (variables.labels[e.key] in e.values) == (e.operator == "In")))
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (variables.maySelect ?
          object.spec.?ingress.orValue([]).transformList(i, rule,
            rule.?ports.orValue([]).exists(p, p.protocol == "TCP" && has(p.port) &&
              type(p.port) == int && p.port <= 9443 && 9443 <= p.?endPort.orValue(p.port)) &&
            !rule.?ports.orValue([]).exists(p, p.protocol == "TCP" && has(p.port) &&
              type(p.port) == int && p.port <= 10250 && 10250 <= p.?endPort.orValue(p.port)),
            JSONPatch{op: "add", path: "/spec/ingress/" + string(i) + "/ports/-", value: {"port": dyn(10250), "protocol": dyn("TCP")}})
        : [])
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: failopen.failopen-example.networkpolicy.deployment.example-webhook
  labels:
    app.kubernetes.io/name: failopen
spec:
  policyName: failopen.failopen-example.networkpolicy.deployment.example-webhook
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: failopen.failopen-example.service.example-webhook.pods
  labels:
    app.kubernetes.io/name: failopen
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: failopen-example
    objectSelector:
      matchLabels:
        app: example-webhook
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      scope: Namespaced
      operations:
      - CREATE
      resources:
      - pods
  variables:
  - name: located
    expression: |
      object.spec.?containers.orValue([]).transformList(i, c, {"path": dyn("/spec/containers/" + string(i)), "spec": dyn(c)}) +
      object.spec.?initContainers.orValue([]).transformList(i, c, {"path": dyn("/spec/initContainers/" + string(i)), "spec": dyn(c)})
  - name: containers
    expression: |
      variables.located.map(c, {
        "name": c.spec.name,
        "spec": c.spec,
        "path": c.path,
        "ports": dyn(c.spec.?ports.orValue([])),
        "env": dyn(c.spec.?env.orValue([])),
        "words": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([])),
        "texts": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([]) + c.spec.?env.orValue([]).map(e, e.?value.orValue(""))),
        "portUses": dyn({
          ?"/livenessProbe/httpGet/port": c.spec.?livenessProbe.?httpGet.?port,
          ?"/livenessProbe/tcpSocket/port": c.spec.?livenessProbe.?tcpSocket.?port,
          ?"/livenessProbe/grpc/port": c.spec.?livenessProbe.?grpc.?port,
          ?"/readinessProbe/httpGet/port": c.spec.?readinessProbe.?httpGet.?port,
          ?"/readinessProbe/tcpSocket/port": c.spec.?readinessProbe.?tcpSocket.?port,
          ?"/readinessProbe/grpc/port": c.spec.?readinessProbe.?grpc.?port,
          ?"/startupProbe/httpGet/port": c.spec.?startupProbe.?httpGet.?port,
          ?"/startupProbe/tcpSocket/port": c.spec.?startupProbe.?tcpSocket.?port,
          ?"/startupProbe/grpc/port": c.spec.?startupProbe.?grpc.?port,
          ?"/lifecycle/preStop/httpGet/port": c.spec.?lifecycle.?preStop.?httpGet.?port,
          ?"/lifecycle/preStop/tcpSocket/port": c.spec.?lifecycle.?preStop.?tcpSocket.?port,
          ?"/lifecycle/preStop/grpc/port": c.spec.?lifecycle.?preStop.?grpc.?port,
          ?"/lifecycle/postStart/httpGet/port": c.spec.?lifecycle.?postStart.?httpGet.?port,
          ?"/lifecycle/postStart/tcpSocket/port": c.spec.?lifecycle.?postStart.?tcpSocket.?port,
          ?"/lifecycle/postStart/grpc/port": c.spec.?lifecycle.?postStart.?grpc.?port
        })
      })
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (!variables.containers.exists(c, c.ports.exists(p, p.?name.orValue("") == "https")) &&
        (variables.containers.exists(c, c.name == "webhook")) && (variables.containers.exists(c, c.ports.exists(p, p.containerPort == 9443 && p.protocol == "TCP")) || !variables.containers.exists(c, c.ports.exists(p, true))) ?
          (variables.containers.filter(c, c.ports.exists(p, p.containerPort == 9443 && p.protocol == "TCP")) + variables.containers).map(c,
            (!has(c.spec.ports) ? [JSONPatch{op: "add", path: c.path + "/ports", value: []}] : []) +
            [JSONPatch{op: "add", path: c.path + "/ports/-", value: {"name": dyn("https"), "containerPort": dyn(9443),
              "hostIP": dyn(object.spec.?hostNetwork.orValue(false) && variables.containers.exists(c, c.ports.exists(p, p.containerPort == 9443 && p.protocol == "TCP" && has(p.hostPort) && !has(p.hostIP))) ? "0.0.0.0" : "")}}])[0]
        : [])
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: failopen.failopen-example.service.example-webhook.pods
  labels:
    app.kubernetes.io/name: failopen
spec:
  policyName: failopen.failopen-example.service.example-webhook.pods
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: failopen.failopen-example.deployment.example-webhook
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":4,"options":{"cluster":true},"sidecars":[{"name":"failopen","container":"webhook","port":9443,"listen":10250,"admin":19090,"renamed":["https","upstream"],"preStop":"absent","service":"failopen-example/example-webhook:443","ignorePaths":["/mutate"],"mutatingPaths":["/mutate"],"marginPaths":["/mutate"]}],"role":"failopen.failopen-example.deployment.example-webhook"}'
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: failopen-example
    objectSelector:
      matchLabels:
        app: example-webhook
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      scope: Namespaced
      operations:
      - CREATE
      resources:
      - pods
  variables:
  - name: located
    expression: |
      object.spec.?containers.orValue([]).transformList(i, c, {"path": dyn("/spec/containers/" + string(i)), "spec": dyn(c)}) +
      object.spec.?initContainers.orValue([]).transformList(i, c, {"path": dyn("/spec/initContainers/" + string(i)), "spec": dyn(c)})
  - name: containers
    expression: |
      variables.located.map(c, {
        "name": c.spec.name,
        "spec": c.spec,
        "path": c.path,
        "ports": dyn(c.spec.?ports.orValue([])),
        "env": dyn(c.spec.?env.orValue([])),
        "words": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([])),
        "texts": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([]) + c.spec.?env.orValue([]).map(e, e.?value.orValue(""))),
        "portUses": dyn({
          ?"/livenessProbe/httpGet/port": c.spec.?livenessProbe.?httpGet.?port,
          ?"/livenessProbe/tcpSocket/port": c.spec.?livenessProbe.?tcpSocket.?port,
          ?"/livenessProbe/grpc/port": c.spec.?livenessProbe.?grpc.?port,
          ?"/readinessProbe/httpGet/port": c.spec.?readinessProbe.?httpGet.?port,
          ?"/readinessProbe/tcpSocket/port": c.spec.?readinessProbe.?tcpSocket.?port,
          ?"/readinessProbe/grpc/port": c.spec.?readinessProbe.?grpc.?port,
          ?"/startupProbe/httpGet/port": c.spec.?startupProbe.?httpGet.?port,
          ?"/startupProbe/tcpSocket/port": c.spec.?startupProbe.?tcpSocket.?port,
          ?"/startupProbe/grpc/port": c.spec.?startupProbe.?grpc.?port,
          ?"/lifecycle/preStop/httpGet/port": c.spec.?lifecycle.?preStop.?httpGet.?port,
          ?"/lifecycle/preStop/tcpSocket/port": c.spec.?lifecycle.?preStop.?tcpSocket.?port,
          ?"/lifecycle/preStop/grpc/port": c.spec.?lifecycle.?preStop.?grpc.?port,
          ?"/lifecycle/postStart/httpGet/port": c.spec.?lifecycle.?postStart.?httpGet.?port,
          ?"/lifecycle/postStart/tcpSocket/port": c.spec.?lifecycle.?postStart.?tcpSocket.?port,
          ?"/lifecycle/postStart/grpc/port": c.spec.?lifecycle.?postStart.?grpc.?port
        })
      })
  - name: webhook
    expression: 'variables.containers.filter(c, c.name == "webhook")[0]'
  - name: fits
    expression: |
      variables.containers.exists(c, c.name == "webhook") &&
      variables.webhook.ports.map(p, p.containerPort == 9443 && p.protocol == "TCP", p.?name.orValue("")) == ["https"] &&
      !variables.containers.exists(c, c.ports.exists(p, p.?name.orValue("") == "https" && p.containerPort != 9443)) &&
      [variables.webhook].all(c, size(c.texts.filter(text, text.contains("):9443"))) <= 0) &&
      !variables.containers.exists(c, c.ports.exists(p, p.containerPort == 10250) || c.portUses.exists(at, port, port == 10250)) &&
      variables.containers.all(c, size(c.texts.filter(text, text.contains("10250"))) <= 0) &&
      !variables.containers.exists(c, c.ports.exists(p, p.containerPort == 19090) || c.portUses.exists(at, port, port == 19090)) &&
      variables.containers.all(c, size(c.texts.filter(text, text.contains("19090"))) <= 0) &&
      !variables.containers.exists(c, c.ports.exists(p, p.?name.orValue("") == "failopen-admin")) &&
      !variables.containers.exists(c, c.ports.exists(p, p.?name.orValue("") == "upstream")) &&
      variables.webhook.texts.exists(text, text.contains("9443")) &&
      variables.webhook.spec.?volumeMounts.orValue([]).exists(m, m.name == "tls") &&
      object.spec.?volumes.orValue([]).exists(it, it.?name.orValue("") == "tls") &&
      !variables.webhook.spec.?lifecycle.?preStop.hasValue() &&
      object.spec.?securityContext.?runAsUser.orValue(1) != 0 &&
      !variables.containers.exists(c, c.name == "failopen") &&
      !object.spec.?volumes.orValue([]).exists(it, it.?name.orValue("") == "failopen-token") &&
      object.spec.restartPolicy == "Always" &&
      object.spec.?hostNetwork.orValue(false) == false &&
      object.spec.?os.?name.orValue("") != "windows" &&
      object.spec.?nodeSelector[?"kubernetes.io/os"].orValue("") != "windows" &&
      !has(object.spec.resources)
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (variables.fits ?
          variables.webhook.ports.transformList(i, p, p.?name.orValue("") == "https",
            JSONPatch{op: "replace", path: variables.webhook.path + "/ports/" + string(i) + "/name", value: "upstream"}) +
          variables.webhook.portUses.transformList(at, port, port == "https",
            JSONPatch{op: "replace", path: variables.webhook.path + at, value: "upstream"}) +
          (!has(variables.webhook.spec.lifecycle) ? [JSONPatch{op: "add", path: variables.webhook.path + "/lifecycle", value: {}}] : []) +
          [JSONPatch{op: "add", path: variables.webhook.path + "/lifecycle/preStop", value: {"httpGet": dyn({"path": dyn("/drained"), "port": dyn(19090)})}}] +
          [JSONPatch{op: "add", path: "/spec/containers/-", value: {
            "name": dyn("failopen"),
            "image": dyn("failopen"),
            "env": dyn([
              dyn({"name": "FAILOPEN_UPSTREAM", "value": "https://127.0.0.1:9443"}),
              dyn({"name": "FAILOPEN_TLS_DIR", "value": "/tls"}),
              dyn({"name": "FAILOPEN_LISTEN_ADDR", "value": ":10250"}),
              dyn({"name": "FAILOPEN_ADMIN_ADDR", "value": ":19090"}),
              dyn({"name": "FAILOPEN_STATUS", "value": "loopback"}),
              dyn({"name": "FAILOPEN_SHUTDOWN_DELAY", "value": "2s"}),
              dyn({"name": "FAILOPEN_SHUTDOWN_TIMEOUT", "value": "25s"}),
              dyn({"name": "FAILOPEN_KUBECONFIG", "value": "in-cluster"}),
              dyn({"name": "FAILOPEN_SERVICE", "value": "failopen-example/example-webhook:443"}),
              dyn({"name": "FAILOPEN_POLICY", "value": "Inherit"}),
              dyn({"name": "FAILOPEN_RULES", "value": "[{\"paths\":[\"/mutate\"],\"policy\":\"Inherit\",\"timeoutMargin\":\"1250ms\",\"apiGroups\":[\"coordination.k8s.io\"],\"resources\":[\"leases\"]}]"})
            ]),
            "ports": dyn([
              dyn({"name": dyn("https"), "containerPort": dyn(10250), "protocol": dyn("TCP")}),
              dyn({"name": dyn("failopen-admin"), "containerPort": dyn(19090), "protocol": dyn("TCP")})
            ]),
            "readinessProbe": dyn({
              "httpGet": dyn({"path": dyn("/readyz"), "port": dyn(19090)}),
              "periodSeconds": dyn(1),
              "timeoutSeconds": dyn(2),
              "failureThreshold": dyn(3)
            }),
            "livenessProbe": dyn({
              "httpGet": dyn({"path": dyn("/livez"), "port": dyn(19090)}),
              "periodSeconds": dyn(3),
              "timeoutSeconds": dyn(3),
              "failureThreshold": dyn(5),
              "terminationGracePeriodSeconds": dyn(1)
            }),
            "resources": dyn({
              "requests": dyn({"cpu": "25m", "memory": "32Mi"}),
              "limits": dyn({"memory": "160Mi"})
            }),
            "securityContext": dyn({
              "allowPrivilegeEscalation": dyn(false),
              "capabilities": dyn({"drop": dyn(["ALL"])}),
              "readOnlyRootFilesystem": dyn(true),
              "runAsNonRoot": dyn(true),
              "seccompProfile": dyn({"type": "RuntimeDefault"})
            }),
            "volumeMounts": dyn([
              dyn({"mountPath": dyn("/tls"), "name": dyn("tls"), "readOnly": dyn(true)}),
              dyn({"name": dyn("failopen-token"), "mountPath": dyn("/var/run/secrets/kubernetes.io/serviceaccount"), "readOnly": dyn(true)})
            ])
          }}] +
          (!object.?spec.?volumes.hasValue() ? [JSONPatch{op: "add", path: "/spec/volumes", value: []}] : []) +
          [JSONPatch{op: "add", path: "/spec/volumes/-", value: {"name": dyn("failopen-token"), "projected": dyn({"sources": dyn([dyn({"serviceAccountToken": dyn({"path": "token"})}), dyn({"configMap": dyn({"name": "kube-root-ca.crt"})})])})}}]
        : [])
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (variables.containers.exists(c, c.name.startsWith("failopen") && c.ports.exists(p, p.containerPort == 10250)) ?
          object.metadata.?annotations.orValue({}).transformList(key, list, key in [
            "traffic.sidecar.istio.io/excludeInboundPorts",
            "config.linkerd.io/skip-inbound-ports",
            "config.linkerd.io/opaque-ports",
            "traffic.kuma.io/exclude-inbound-ports",
            "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
            "openservicemesh.io/inbound-port-exclusion-list"
          ] &&
            (list.split(",").exists(item, item.trim() == "9443")) &&
            !list.split(",").exists(item, item.trim() == "10250"),
            JSONPatch{op: "replace", path: "/metadata/annotations/" + jsonpatch.escapeKey(key), value: list + ",10250"})
        : [])
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: failopen.failopen-example.deployment.example-webhook
  labels:
    app.kubernetes.io/name: failopen
spec:
  policyName: failopen.failopen-example.deployment.example-webhook
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: failopen.failopen-example.service.example-webhook
  labels:
    app.kubernetes.io/name: failopen
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: failopen-example
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      scope: Namespaced
      operations:
      - CREATE
      - UPDATE
      resources:
      - services
      resourceNames:
      - example-webhook
  variables:
  - name: fits
    expression: |
      object.spec.?selector[?"app"] == optional.of("example-webhook") &&
      (object.spec.?ports.orValue([]).exists(p, p.port == 443 && p.protocol == "TCP" && p.targetPort == 9443) ||
        object.spec.?ports.orValue([]).exists(p, p.port == 443 && p.protocol == "TCP" && p.targetPort == "https"))
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (variables.fits && (object.spec.?ports.orValue([]).exists(p, p.port == 443 && p.protocol == "TCP" && p.targetPort == 9443)) ?
          object.spec.?ports.orValue([]).transformList(i, p, p.port == 443 && p.protocol == "TCP" && p.targetPort == 9443,
            JSONPatch{op: "replace", path: "/spec/ports/" + string(i) + "/targetPort", value: "https"}) +
          (!object.?metadata.?annotations.hasValue() ? [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}] : []) +
          [JSONPatch{op: "add", path: "/metadata/annotations/failopen~1record", value: "{\"version\":3,\"targetPorts\":[[443,9443]]}"}]
        : [])
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (!variables.fits ?
          (object.metadata.?annotations[?"failopen/record"].orValue("") ==
            "{\"version\":3,\"targetPorts\":[[443,9443]]}" ? [JSONPatch{op: "remove", path: "/metadata/annotations/failopen~1record"}] : [])
        : [])
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: failopen.failopen-example.service.example-webhook
  labels:
    app.kubernetes.io/name: failopen
spec:
  policyName: failopen.failopen-example.service.example-webhook
