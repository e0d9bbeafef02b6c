"""Brings about each trouble in docs/runbooks.md, and runs that page's commands as they are written."""

from __future__ import annotations

import base64
import json
import re
from pathlib import Path

from plane import Json, issue, wait_for
from stage import Stage

PAGE = (Path(__file__).parents[2] / "docs/runbooks.md").read_text()


def blocks(heading: str) -> list[str]:
    section = PAGE.split(f"# {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


def follow(stage: Stage, heading: str, step: int = 0) -> str:
    """What the commands of one step print."""
    return stage.shell("".join([*blocks("Runbooks"), blocks(heading)[step]])).stdout


def shows(stage: Stage, heading: str, text: str, step: int = 0) -> None:
    printed = follow(stage, heading, step)
    assert text in printed, f"{heading}, step {step}, lacks {text!r}:\n{printed}"


def incident(stage: Stage) -> None:
    stage.apply(stage.inject(stage.manifests(), "--capture", "--rules-configmap=failopen-rules"))
    stage.expect("bad-patch", "failopen: the webhook sent a bad patch")
    follow(stage, "Open a hook for an hour")
    wait_for(lambda: re.search(r"Rules from the file\n.*}\n", follow(stage, "FailopenIntervening")), "the rule in both replicas", 30)
    assert "denied on request" in stage.write("deny")

    template = json.loads(stage.manifests().splitlines()[2])["spec"]["template"]
    template["metadata"]["labels"] = {"misbehave": "bad-patch"}
    spec = {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
    stage.node.kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}))
    stage.settle("web")
    shows(stage, "FailopenIntervening", "ReplicaSet/web-")
    shows(stage, "FailopenIntervening", "/metadata/annotations/webhook-test", 1)
    shows(stage, "FailopenIntervening", "a webhook was skipped in the dry run", 2)
    shows(stage, "FailopenIntervening", "labelled failopen/skipped", 2)
    stage.node.kubectl("delete", "deployment/web")

    stage.node.kubectl("patch", "configmap/failopen-rules", "-p", json.dumps({"data": {"rules.yaml": "- {polcy: Fail}"}}))
    stage.node.kubectl("annotate", "pods", "--all", "--overwrite", "failopen/refresh=again")
    wait_for(lambda: "rule 0: polcy" in follow(stage, "FailopenRulesFileUnusable"), "the mistake", 30)
    stage.node.kubectl("delete", "configmap/failopen-rules")


def limits(stage: Stage) -> None:
    stage.apply(stage.inject(stage.manifests(), "--set=MAX_BODY=100", "--set=MAX_CONNECTIONS=1"))
    stage.expect("bad-patch", "doc is missing path")
    with stage.losing_no_call():
        wait_for(lambda: "Spliced for connection_limit" in follow(stage, "FailopenSplicing"), "a splice")
    shows(stage, "FailopenPassingUnjudged", "too_large")
    for heading in ("FailopenPassingUnjudged", "FailopenSplicing"):
        shows(stage, heading, "configured", 1)
    stage.settle()
    stage.expect("bad-patch", "failopen: ")


def certificates(stage: Stage) -> None:
    stage.apply(stage.inject(stage.manifests(), "--tls-secret=absent"))
    stage.expect("bad-patch", "doc is missing path")
    shows(stage, "FailopenStuckSplicing", "no certificate here has its key beside it")
    shows(stage, "FailopenStuckSplicing", "configured", 1)
    stage.settle()
    stage.expect("bad-patch", "failopen: ")
    shows(stage, "FailopenCertificateExpiring", "notAfter=")
    shows(stage, "FailopenCertificateRefused", "stdin: OK")

    other = stage.node.work / "other"
    other.mkdir()
    issue(other, [])
    bundle = [{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": base64.b64encode((other / "ca.crt").read_bytes()).decode()}]
    stage.node.kubectl("patch", "mutatingwebhookconfiguration/hook", "--type=json", "-p", json.dumps(bundle))
    stage.expect("good-patch", "x509")
    shows(stage, "FailopenStuckSplicing", "caBundle")
    shows(stage, "FailopenCertificateRefused", "verification failed")


def hazard(stage: Stage) -> None:
    """The kubelet refuses exactly the containers that `failopen check` calls a hazard."""
    for name, context, is_hazard in (("root", {"runAsUser": 0}, True), ("opted-out", {"runAsUser": 0, "runAsNonRoot": False}, False)):
        spec: Json = {"securityContext": {"runAsNonRoot": True, "runAsUser": 1000}, "containers": [{"name": "app", "image": "localhost/pause:test"}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "kube-public"}, "spec": spec}
        (stage.node.work / "pod.json").write_text(json.dumps(pod))
        (stage.node.work / "patch.json").write_text(json.dumps([{"op": "add", "path": "/spec/containers/0/securityContext", "value": context}]))
        assert ("root_under_non_root" in stage.shell("failopen check --object pod.json --patch patch.json").stdout) == is_hazard
        spec["containers"][0]["securityContext"] = context
        stage.node.kubectl("create", "-f", "-", input=json.dumps(pod))
        status = "CreateContainerConfigError" if is_hazard else "Running"
        wait_for(lambda: status in stage.node.kubectl("get", "pod", "-n", "kube-public", name), status)
        stage.node.kubectl("delete", "pod", "-n", "kube-public", name, "--now")
    shows(stage, "FailopenHazard", "configured")
    stage.settle()
    assert "root_under_non_root" in stage.exec("status")


def runbooks(stage: Stage) -> None:
    for trouble in (incident, hazard, limits, certificates):
        trouble(stage)
