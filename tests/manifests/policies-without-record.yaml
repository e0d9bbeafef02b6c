---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: failopen-default-operator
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
  name: failopen-default-operator
  labels:
    app.kubernetes.io/name: failopen
  annotations:
    failopen/record: '{"version":3,"generatedFor":"default/operator","created":["/metadata/annotations"]}'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: failopen-default-operator
subjects:
- kind: ServiceAccount
  namespace: default
  name: default
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: failopen.default.deployment.operator
  namespace: default
  labels:
    app.kubernetes.io/name: failopen
spec:
  podSelector:
    matchLabels:
      app: operator
      failopen/injected: "true"
  policyTypes:
  - Ingress
  ingress:
  - ports:
    - port: 19443
      protocol: TCP
    - port: 9443
      protocol: TCP
    from:
    - ipBlock:
        cidr: "192.0.2.0/24"
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: failopen.default.service.hook.pods
  labels:
    app.kubernetes.io/name: failopen
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: default
    objectSelector:
      matchLabels:
        app: operator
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
        (variables.containers.exists(c, c.ports.exists(p, p.containerPort == 9443 && p.protocol == "TCP")) &&
        size(variables.containers.filter(c, !c.name.startsWith("failopen") && c.ports.exists(p, p.?name.orValue("") == "webhook-server" && !(p.containerPort == 9443 && p.protocol == "TCP")))) > 0 ?
          variables.containers.filter(c, !c.name.startsWith("failopen") && c.ports.exists(p, p.?name.orValue("") == "webhook-server" && !(p.containerPort == 9443 && p.protocol == "TCP"))).map(c,
          c.ports.transformList(i, p, p.?name.orValue("") == "webhook-server",
            JSONPatch{op: "replace", path: c.path + "/ports/" + string(i) + "/name", value: "not-9443"}) +
          c.portUses.transformList(at, port, port == "webhook-server",
            JSONPatch{op: "replace", path: c.path + at, value: "not-9443"}))[0]
        : [])
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (!variables.containers.exists(c, c.ports.exists(p, p.?name.orValue("") == "webhook-server")) ?
          (variables.containers.filter(c, c.ports.exists(p, p.containerPort == 9443 && p.protocol == "TCP")) + variables.containers).map(c,
            (!has(c.spec.ports) ? [JSONPatch{op: "add", path: c.path + "/ports", value: []}] : []) +
            [JSONPatch{op: "add", path: c.path + "/ports/-", value: {"name": dyn("webhook-server"), "containerPort": dyn(9443),
              "hostIP": dyn(object.spec.?hostNetwork.orValue(false) && variables.containers.exists(c, c.ports.exists(p, p.containerPort == 9443 && p.protocol == "TCP" && has(p.hostPort) && !has(p.hostIP))) ? "0.0.0.0" : "")}}])[0]
        : [])
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: failopen.default.service.hook.pods
  labels:
    app.kubernetes.io/name: failopen
spec:
  policyName: failopen.default.service.hook.pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: failopen.default.deployment.operator
  labels:
    app.kubernetes.io/name: failopen
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: default
    objectSelector:
      matchLabels:
        app: operator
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
    expression: 'variables.containers.filter(c, c.name == "manager")[0]'
  - name: fits
    expression: |
      !variables.containers.exists(c, c.name in ["failopen"]) &&
      object.spec.restartPolicy == "Always" &&
      object.spec.?hostNetwork.orValue(false) == false &&
      object.spec.?os.?name.orValue("") != "windows" &&
      object.spec.?nodeSelector[?"kubernetes.io/os"].orValue("") != "windows" &&
      !has(object.spec.resources) &&
      !object.spec.?volumes.orValue([]).exists(v, v.name in ["failopen-tls", "failopen-rules", "failopen-captures"]) &&
      variables.containers.exists(c, c.name == "manager") &&
      variables.webhook.ports.map(p, p.containerPort == 9443 && p.protocol == "TCP", p.?name.orValue("")) == ["webhook-server"] &&
      !variables.containers.exists(c, c.ports.exists(p, p.?name.orValue("") == "webhook-server" && p.containerPort != 9443)) &&
      !variables.containers.exists(c, c.ports.exists(p, p.containerPort in [19443, 19090] || p.?name.orValue("") in ["failopen-admin", "upstream"])) &&
      !variables.containers.exists(c, c.portUses.exists(at, port, port in [19443, 19090])) &&
      !variables.containers.exists(c, c.texts.exists(text, text.contains("19443"))) &&
      !variables.containers.exists(c, c.texts.exists(text, text.contains("19090"))) &&
      !variables.webhook.spec.?lifecycle.?preStop.hasValue() &&
      ![variables.webhook].exists(c, c.texts.exists(text, text.contains("):9443"))) &&
      object.spec.?securityContext.?runAsUser.orValue(1) != 0 &&
      (object.spec.?securityContext.?seccompProfile.hasValue() || variables.webhook.spec.?securityContext.?seccompProfile.?type.orValue("Unconfined") == "Unconfined")
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (variables.fits ?
          variables.webhook.ports.transformList(i, p, p.?name.orValue("") == "webhook-server",
            JSONPatch{op: "replace", path: variables.webhook.path + "/ports/" + string(i) + "/name", value: "upstream"}) +
          variables.webhook.portUses.transformList(at, port, port == "webhook-server",
            JSONPatch{op: "replace", path: variables.webhook.path + at, value: "upstream"}) +
          (!has(variables.webhook.spec.lifecycle) ? [JSONPatch{op: "add", path: variables.webhook.path + "/lifecycle", value: {}}] : []) +
          [JSONPatch{op: "add", path: variables.webhook.path + "/lifecycle/preStop", value: {"httpGet": dyn({"path": dyn("/drained"), "port": dyn(19090)})}}] +
          (!object.?spec.?initContainers.hasValue() ? [JSONPatch{op: "add", path: "/spec/initContainers", value: []}] : []) +
          [JSONPatch{op: "add", path: "/spec/initContainers/-", value: {
            "name": dyn("failopen"),
            "image": dyn("failopen:1"),
            "env": dyn([
              dyn({"name": "FAILOPEN_UPSTREAM", "value": "https://127.0.0.1:9443"}),
              dyn({"name": "FAILOPEN_TLS_DIR", "value": "/etc/failopen/tls"}),
              dyn({"name": "FAILOPEN_LISTEN_ADDR", "value": ":19443"}),
              dyn({"name": "FAILOPEN_ADMIN_ADDR", "value": ":19090"}),
              dyn({"name": "FAILOPEN_STATUS", "value": "loopback"}),
              dyn({"name": "FAILOPEN_SHUTDOWN_DELAY", "value": "2s"}),
              dyn({"name": "FAILOPEN_SHUTDOWN_TIMEOUT", "value": "9s"}),
              dyn({"name": "FAILOPEN_KUBECONFIG", "value": "in-cluster"}),
              dyn({"name": "FAILOPEN_SERVICE", "value": "default/hook:443"}),
              dyn({"name": "FAILOPEN_RULES_FILE", "value": "/etc/failopen/rules/rules.yaml"}),
              dyn({"name": "FAILOPEN_CAPTURE_DIR", "value": "/var/lib/failopen/captures"}),
              dyn({"name": "FAILOPEN_EVENTS", "value": "true"}),
              dyn({"name": "FAILOPEN_MAX_BODY", "value": "2Mi"}),
              dyn({"name": "FAILOPEN_POLICY", "value": "Repair"}),
              dyn({"name": "FAILOPEN_RULES", "value": "[{\"paths\":[\"/shared\"],\"policy\":\"Repair\",\"timeoutMargin\":\"0\"}]"})
            ]),
            "ports": dyn([
              dyn({"name": dyn("webhook-server"), "containerPort": dyn(19443), "protocol": dyn("TCP")}),
              dyn({"name": dyn("failopen-admin"), "containerPort": dyn(19090), "protocol": dyn("TCP")})
            ]),
            "readinessProbe": dyn({
              "httpGet": dyn({"path": dyn("/readyz"), "port": dyn(19090)}),
              "periodSeconds": dyn(1),
              "timeoutSeconds": dyn(3),
              "failureThreshold": dyn(6)
            }),
            "livenessProbe": dyn({
              "httpGet": dyn({"path": dyn("/livez"), "port": dyn(19090)}),
              "periodSeconds": dyn(10),
              "timeoutSeconds": dyn(3),
              "failureThreshold": dyn(6)
            }),
            "resources": dyn({
              "requests": dyn({"cpu": "25m", "memory": "32Mi"}),
              "limits": dyn({"cpu": "2", "memory": "160Mi"})
            }),
            "securityContext": dyn({
              "allowPrivilegeEscalation": dyn(false),
              "capabilities": dyn({"drop": dyn(["ALL"])}),
              "readOnlyRootFilesystem": dyn(true),
              "runAsNonRoot": dyn(true)
            }),
            "volumeMounts": dyn([
              dyn({"name": dyn("failopen-tls"), "mountPath": dyn("/etc/failopen/tls"), "readOnly": dyn(true)}),
              dyn({"name": dyn("failopen-rules"), "mountPath": dyn("/etc/failopen/rules"), "readOnly": dyn(true)}),
              dyn({"name": "failopen-captures", "mountPath": "/var/lib/failopen/captures"})
            ]),
            "restartPolicy": dyn("Always"),
            "startupProbe": dyn({
              "httpGet": dyn({"path": dyn("/livez"), "port": dyn(19090)}),
              "periodSeconds": dyn(1),
              "timeoutSeconds": dyn(3),
              "failureThreshold": dyn(60)
            }),
            "lifecycle": dyn({"preStop": dyn({"exec": dyn({"command": dyn(["failopen", "drain"])})})})
          }}] +
          (!object.?spec.?volumes.hasValue() ? [JSONPatch{op: "add", path: "/spec/volumes", value: []}] : []) +
          [JSONPatch{op: "add", path: "/spec/volumes/-", value: {"name": dyn("failopen-tls"), "secret": dyn({"secretName": dyn("own"), "optional": dyn(true)})}}] +
          [JSONPatch{op: "add", path: "/spec/volumes/-", value: {"name": dyn("failopen-rules"), "configMap": dyn({"name": dyn("rules"), "optional": dyn(true)})}}] +
          [JSONPatch{op: "add", path: "/spec/volumes/-", value: {"name": dyn("failopen-captures"), "emptyDir": dyn({"sizeLimit": "32Mi"})}}] +
          (!object.?metadata.?labels.hasValue() ? [JSONPatch{op: "add", path: "/metadata/labels", value: {}}] : []) +
          [JSONPatch{op: "add", path: "/metadata/labels/failopen~1injected", value: "true"}]
        : [])
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (variables.containers.exists(c, c.name == "failopen" && c.ports.exists(p, p.containerPort == 19443)) ?
          object.metadata.?annotations.orValue({}).transformList(key, list, key in [
            "traffic.sidecar.istio.io/excludeInboundPorts",
            "config.linkerd.io/skip-inbound-ports",
            "config.linkerd.io/opaque-ports",
            "traffic.kuma.io/exclude-inbound-ports",
            "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
            "openservicemesh.io/inbound-port-exclusion-list"
          ] &&
            (list.split(",").exists(item, item.trim() == "9443")) &&
            !list.split(",").exists(item, item.trim() == "19443"),
            JSONPatch{op: "replace", path: "/metadata/annotations/" + jsonpatch.escapeKey(key), value: list + ",19443"})
        : [])
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: failopen.default.deployment.operator
  labels:
    app.kubernetes.io/name: failopen
spec:
  policyName: failopen.default.deployment.operator
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: failopen.default.service.hook
  labels:
    app.kubernetes.io/name: failopen
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: default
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
      - hook
  variables:
  - name: fits
    expression: |
      object.spec.?selector[?"app"] == optional.of("operator") &&
      (object.spec.?ports.orValue([]).exists(p, p.port == 443 && p.protocol == "TCP" && p.targetPort == 9443) ||
        object.spec.?ports.orValue([]).exists(p, p.port == 443 && p.protocol == "TCP" && p.targetPort == "webhook-server"))
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: |
        (variables.fits && (object.spec.?ports.orValue([]).exists(p, p.port == 443 && p.protocol == "TCP" && p.targetPort == 9443)) ?
          object.spec.?ports.orValue([]).transformList(i, p, p.port == 443 && p.protocol == "TCP" && p.targetPort == 9443,
            JSONPatch{op: "replace", path: "/spec/ports/" + string(i) + "/targetPort", value: "webhook-server"}) +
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
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: failopen.default.service.hook
  labels:
    app.kubernetes.io/name: failopen
spec:
  policyName: failopen.default.service.hook
