"""Pods are made while the webhook has no replicas. `failopen missed` finds them, and its cures are run as printed."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Iterator

from plane import Client, Json, wait_for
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
    stage.expect("good-patch", "patched")
    create(stage, "Deployment", "fine")
    fine = running(stage, 1, "patched")
    stage.node.kubectl("scale", "deployment/hook", "--replicas=0")
    stage.settle()
    by_hand = {"replicas": 3, "updateStrategy": {"type": "OnDelete"}}
    for kind, name, spec in [("Deployment", "web", {"replicas": 2}), ("Deployment", "legacy", {"replicas": 2, "strategy": {"type": "Recreate"}}),
                             ("StatefulSet", "db", by_hand), ("DaemonSet", "agent", {}), ("Job", "batch", {}), ("Pod", "bare", {})]:
        create(stage, kind, name, **spec)
    stage.node.kubectl("create", "poddisruptionbudget", "db", "--selector=workload=db", "--min-available=2")
    skipped = running(stage, 11) - fine
    code, report = missed(stage)
    assert code == 2 and "no ready endpoint" in report["unknowns"][0]["message"], report
    down = stage.shell("failopen audit --live --fail-on warning")
    assert down.returncode == 1 and "warning: no-backend" in down.stdout, down.stdout

    stage.node.kubectl("scale", "deployment/hook", "--replicas=2")
    stage.settle()
    stage.expect("good-patch", "patched")
    code, report = missed(stage)
    assert code == 1 and {pod for row in report["workloads"] for pod in row["pods"]} == skipped and not report["unknowns"], report
    on_terminal = stage.shell("script -qec 'failopen missed' /dev/null").stdout
    assert "Reading deployments" in on_terminal and "Pods that lack something: 10 of 13" in on_terminal, on_terminal
    cures = {row["owner"]: row["cure"] for row in report["workloads"]}
    assert all(cure in on_terminal for cure in cures.values()), on_terminal
    # The CronJob is left to cure this one.
    assert "--restart" in cures.pop("Deployment/legacy")
    with fewest_ready(stage, "db") as fewest:
        for cure in cures.values():
            ran = stage.shell(cure)
            assert ran.returncode == 0 or ("--restart" in cure and "default: done" in ran.stdout), ran.stdout
    assert fewest == [2], fewest
    running(stage, 8, "patched")
    with fewest_ready(stage, "legacy") as fewest:
        log = run_cron_job(stage)
    assert fewest == [1] and "Job/batch in default: not finished" in log, (fewest, log)
    running(stage, 11)
    assert [(row["owner"], row["pods"][0] in skipped) for row in missed(stage)[1]["workloads"]] == [("Job/batch", True)]
    stage.node.kubectl("delete", "poddisruptionbudget/db")


@contextlib.contextmanager
def fewest_ready(stage: Stage, workload: str) -> Iterator[list[int]]:
    """Watches a workload's pods, and afterwards holds the least number of them that were ready and not stopping."""
    def watch() -> None:
        api, end = Client(stage.node.work), time.monotonic() + 300
        while time.monotonic() < end and not stop.wait(0.05):
            pods = api.call("GET", f"/api/v1/namespaces/default/pods?labelSelector=workload={workload}")[1]["items"]
            staying = [pod["status"].get("conditions", []) for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            counts.append(sum((each["type"], each["status"]) == ("Ready", "True") for conditions in staying for each in conditions))

    counts: list[int] = []
    stop, watcher = threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        yield counts
    finally:
        stop.set()
        watcher.join()
    counts[:] = [min(counts)]


def run_cron_job(stage: Stage) -> str:
    """Installs it as the manual says, runs it once, and gives its log."""
    root = stage.release.unpacked
    install = next(block for block in (root / "docs/missed.md").read_text().split("```") if "kubectl apply -f deploy/missed\n" in block)
    ran = stage.shell(f"set -e; cd {root}\n{install.removeprefix('sh')}")
    assert ran.returncode == 0, ran.stdout
    own = ["-n", "failopen-missed"]
    stage.node.kubectl("patch", *own, "cronjob/restart", "-p", json.dumps({"spec": {"suspend": True}}))
    stage.node.kubectl("create", *own, "job", "now", "--from=cronjob/restart")
    stage.node.kubectl("wait", *own, "job/now", "--for=condition=Failed", "--timeout=100s")
    log = stage.node.kubectl("logs", *own, "job/now")
    stage.node.kubectl("delete", "-f", str(root / "deploy/missed"), "--wait=false")
    return log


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
