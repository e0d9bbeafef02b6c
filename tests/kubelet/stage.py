"""The example webhook on a real node, under the restricted Pod Security level, and writes that go through it."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from node import Node
from plane import Client, Json, asset, wait_for


@dataclass
class Release:
    """What `release/build FOLDER localhost/failopen` wrote for this machine, and its archive once unpacked."""

    folder: Path
    unpacked: Path
    version: str

    @staticmethod
    def unpack(folder: Path, into: Path) -> Release:
        [archive] = folder.glob("*.tar.gz")
        shutil.unpack_archive(archive, into)
        return Release(folder, into / archive.name.removesuffix(".tar.gz"), archive.name.split("-")[1])


@dataclass
class Stage:
    node: Node
    release: Release

    def manifests(self, failure_policy: str = "Fail") -> str:
        files = {name: base64.b64encode((self.node.work / name).read_bytes()).decode() for name in ("ca.crt", "tls.crt", "tls.key")}
        hook, labels = {"name": "hook", "namespace": "default"}, {"app": "hook"}
        pod = {
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "volumes": [{"name": "tls", "secret": {"secretName": "hook"}}],
            "containers": [{
                "name": "webhook", "image": f"localhost/failopen-example-webhook:{self.release.version}",
                "args": ["--listen=0.0.0.0:9443", "--tls-cert=/tls/tls.crt", "--tls-key=/tls/tls.key"],
                "ports": [{"name": "https", "containerPort": 9443}],
                "readinessProbe": {"tcpSocket": {"port": 9443}, "periodSeconds": 1},
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
                "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
            }],
        }
        webhook = {
            "name": "hook.example.test", "failurePolicy": failure_policy, "sideEffects": "None", "timeoutSeconds": 5,
            "admissionReviewVersions": ["v1"], "objectSelector": {"matchExpressions": [{"key": "misbehave", "operator": "Exists"}]},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps", "pods"], "operations": ["CREATE"]}],
            "clientConfig": {"service": {**hook, "path": "/mutate"}, "caBundle": files["ca.crt"]},
        }
        template = {"metadata": {"labels": labels}, "spec": pod}
        documents = [
            ("v1", "Secret", {"data": files}),
            ("v1", "Service", {"spec": {"selector": labels, "ports": [{"port": 443, "targetPort": "https"}]}}),
            ("apps/v1", "Deployment", {"spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}}),
            ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", {"webhooks": [webhook]}),
        ]
        return "".join(json.dumps({"apiVersion": api, "kind": kind, "metadata": hook, **rest}) + "\n" for api, kind, rest in documents)

    def failopen(self, text: str, *arguments: str) -> str:
        return subprocess.run([self.release.unpacked / "failopen", *arguments], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout

    def shell(self, script: str) -> subprocess.CompletedProcess[str]:
        """Runs commands from the manual or from a report, with the variables that the runbooks use."""
        environment = {
            "PATH": os.pathsep.join([str(self.release.unpacked), asset(""), os.defpath]), "HOME": str(self.node.work),
            "KUBECONFIG": str(self.node.work / "admin.json"), "NS": "default", "WORKLOAD": "deployment/hook",
            "SELECTOR": "app=hook", "IMAGE": f"localhost/failopen:{self.release.version}", "SECRET": "hook", "CONFIGURATION": "hook",
        }
        return subprocess.run(["bash", "-c", script], env=environment, cwd=self.node.work, timeout=120, text=True,
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def inject(self, text: str, *flags: str) -> str:
        return self.failopen(text, "inject", "--strict", *flags)

    def apply(self, text: str) -> None:
        self.node.kubectl("apply", "-f", "-", input=text)
        self.settle()

    def settle(self, deployment: str = "hook") -> None:
        self.node.kubectl("rollout", "status", f"deployment/{deployment}", "--timeout=120s")
        wait_for(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in self.list("pods")), "old pods to go")

    def list(self, resource: str) -> list[Json]:
        return list(self.node.api.call("GET", f"/api/v1/namespaces/default/{resource}")[1]["items"])

    def exec(self, *arguments: str, workload: str = "deployment/hook") -> str:
        return self.node.kubectl("exec", workload, "-c", "failopen", "--", "failopen", *arguments)

    def write(self, behaviour: str, api: Client | None = None) -> str:
        """`patched`, `unchanged`, or why the write was refused."""
        body = {"metadata": {"name": "probe", "labels": {"misbehave": behaviour}}}
        status, answer = (api or self.node.api).call("POST", "/api/v1/namespaces/default/configmaps?dryRun=All", body)
        if status != 201:
            return str(answer["message"])
        return "patched" if "patched" in answer["metadata"]["labels"] else "unchanged"

    def expect(self, behaviour: str, outcome: str) -> None:
        """kube-proxy follows a rollout by up to a second, so the first writes may go astray."""
        with contextlib.suppress(TimeoutError):
            return wait_for(lambda: outcome in self.write(behaviour), outcome, 20)
        raise AssertionError(f"expected {outcome!r}, and got {self.write(behaviour)!r}")

    @contextlib.contextmanager
    def losing_no_call(self) -> Iterator[None]:
        stop, counts = threading.Event(), [Counter[str]() for _ in range(4)]

        def keep_writing(count: Counter[str]) -> None:
            api, end = Client(self.node.work), time.monotonic() + 300
            while time.monotonic() < end and not stop.wait(0.02):
                count[self.write("good-patch", api)] += 1

        writers = [threading.Thread(target=keep_writing, args=[count]) for count in counts]
        for writer in writers:
            writer.start()
        try:
            yield
        finally:
            stop.set()
            for writer in writers:
                writer.join()
        seen = sum(counts, Counter[str]())
        assert set(seen) == {"patched"}, seen
