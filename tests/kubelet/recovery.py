"""Pods are made while the webhook has no replicas. `failopen missed` finds them, and its cures are run as printed."""

from __future__ import annotations

import json

from plane import Json, wait_for
from stage import Stage

KINDS = "deployments,statefulsets,daemonsets,jobs,pods"


def create(stage: Stage, kind: str, name: str, behaviour: str = "good-patch", **spec: Json) -> None:
    labels = {"misbehave": behaviour, "workload": name}
    context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True,
               "seccompProfile": {"type": "RuntimeDefault"}}
    pod = {"containers": [{"name": "app", "image": "localhost/pause:test", "securityContext": context}],
           "terminationGracePeriodSeconds": 1, "restartPolicy": "Never" if kind == "Job" else "Always"}
    spec["template"] = {"metadata": {"labels": labels}, "spec": pod}
    if kind != "Job":
        spec["selector"] = {"matchLabels": labels}
    version = {"Job": "batch/v1", "Pod": "v1"}.get(kind, "apps/v1")
    manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": {"workload": name}}, "spec": spec}
    if kind == "Pod":
        manifest |= {"metadata": {"name": name, "labels": labels}, "spec": pod}
    stage.node.kubectl("create", "-f", "-", input=json.dumps(manifest))


def running(stage: Stage, count: int, label: str = "workload") -> set[str]:
    """Waits for this many running pods with the label, and gives their names."""
    def names() -> set[str]:
        return {pod["metadata"]["name"] for pod in stage.list("pods")
                if label in pod["metadata"]["labels"] and pod["status"]["phase"] == "Running"}

    wait_for(lambda: len(names()) == count, f"{count} pods with the label {label}", 120)
    return names()


def missed(stage: Stage) -> tuple[int, Json]:
    ran = stage.shell("failopen missed -o json")
    return ran.returncode, json.loads(ran.stdout)


def outage(stage: Stage) -> None:
    create(stage, "Deployment", "fine")
    fine = running(stage, 1)
    stage.node.kubectl("scale", "deployment/hook", "--replicas=0")
    stage.settle()
    for kind, name, spec in [("Deployment", "web", {"replicas": 2}), ("StatefulSet", "db", {"replicas": 2}), ("DaemonSet", "agent", {}),
                             ("Job", "batch", {}), ("Job", "once", {"backoffLimit": 0}), ("Pod", "bare", {})]:
        create(stage, kind, name, **spec)
    skipped = running(stage, 9) - fine
    code, report = missed(stage)
    assert code == 2 and "no ready endpoint" in report["unknowns"][0]["message"], report

    stage.node.kubectl("scale", "deployment/hook", "--replicas=2")
    stage.settle()
    stage.expect("good-patch", "patched")
    code, report = missed(stage)
    assert code == 1 and {pod for row in report["workloads"] for pod in row["pods"]} == skipped and not report["unknowns"], report
    on_terminal = stage.shell("script -qec 'failopen missed' /dev/null").stdout
    assert "Reading deployments" in on_terminal and "Pods that lack something: 8 of 11" in on_terminal, on_terminal
    for row in report["workloads"]:
        ran = stage.shell(row["cure"])
        assert ran.returncode == 0 and row["cure"] in on_terminal, ran.stdout
    running(stage, 9, "patched")
    running(stage, 9)
    assert missed(stage) == (0, {"checked": 11, "workloads": [], "unknowns": []})


def event(stage: Stage) -> None:
    create(stage, "Deployment", "skipped", "bad-patch")
    wait_for(lambda: "WebhookSkipped" in stage.node.kubectl("describe", "replicaset", "-l", "workload=skipped"), "the Event")
    pod = next(pod["metadata"]["name"] for pod in stage.list("pods") if pod["metadata"]["labels"].get("app") == "hook")
    for path, code in (("status", 403), ("metrics", 200), ("readyz", 200)):
        assert stage.node.api.call("GET", f"/api/v1/namespaces/default/pods/{pod}:19090/proxy/{path}")[0] == code, path


def recovery(stage: Stage) -> None:
    stage.apply(stage.inject(stage.manifests("Ignore"), "--events"))
    outage(stage)
    event(stage)
    stage.node.kubectl("delete", KINDS, "-l", "workload")
