"""Admission policies are written once, from the live cluster, and the webhook's owner then goes on changing it."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable

from plane import Json
from runbooks import shows
from stage import Stage

Change = Callable[[Json], None]


def harmless(pod: Json) -> None:
    """Each list gains a first item, and the pod loses the token that failopen would read the cluster with."""
    [webhook] = pod["containers"]
    webhook["ports"].insert(0, {"name": "metrics", "containerPort": 8080})
    webhook["readinessProbe"]["tcpSocket"]["port"] = "https"
    pod["volumes"].insert(0, {"name": "scratch", "emptyDir": {}})
    context = {**webhook["securityContext"], "runAsUser": 1000}
    pod["containers"].insert(0, {"name": "helper", "image": "localhost/pause:test", "securityContext": context})
    pod["automountServiceAccountToken"] = False


def renamed_volume(pod: Json) -> None:
    pod["volumes"][0]["name"] = pod["containers"][0]["volumeMounts"][0]["name"] = "certs"


def renamed_port(pod: Json) -> None:
    pod["containers"][0]["ports"][0]["name"] = "serving"


def deploy(stage: Stage, change: Change = lambda _: None) -> None:
    """Replaces the Service and the Deployment whole, as an operator does, and has the pods made anew."""
    _, service, deployment, _ = map(json.loads, stage.manifests().splitlines())
    service["spec"]["ports"][0]["targetPort"] = 9443
    template = deployment["spec"]["template"]
    template["metadata"]["annotations"] = {"deployed": str(time.time())}
    template["spec"]["terminationGracePeriodSeconds"] = 8
    change(template["spec"])
    stage.node.kubectl("replace", "-f", "-", input=json.dumps(service) + json.dumps(deployment))
    stage.settle()


def expect(stage: Stage, is_covered: bool) -> None:
    stage.expect("good-patch", "patched")
    stage.expect("bad-patch", "failopen: the webhook sent a bad patch" if is_covered else "add operation does not apply")


def audit(stage: Stage) -> tuple[bool, list[str]]:
    """Whether the hook is covered, and the findings."""
    found = json.loads(stage.shell("failopen audit --live -o json").stdout)
    return found["hooks"][0]["covered"], [each["id"] for each in found["findings"]]


def run_as_printed(stage: Stage, commands: list[str]) -> None:
    ran = stage.shell("\n".join(["set -eo pipefail", *commands]))
    assert ran.returncode == 0, ran.stdout
    stage.settle()


def fleet(stage: Stage) -> None:
    deploy(stage)
    command = "failopen inject --live --cluster --output admission-policy --report report.json"
    run_as_printed(stage, [f"{command} | kubectl apply -f -"])
    report = json.loads((stage.node.work / "report.json").read_text())
    run_as_printed(stage, report["activate"])
    expect(stage, True)
    assert audit(stage) == (True, [])
    shows(stage, "FailopenCoverEnded", "webhook,failopen")

    # No call may be lost while the pods that stop have the sidecar.
    for change, is_covered, is_lossless in ((harmless, True, True), (renamed_volume, False, True), (renamed_port, False, False)):
        with stage.losing_no_call() if is_lossless else contextlib.nullcontext():
            deploy(stage, change)
        expect(stage, is_covered)
        assert audit(stage) == (is_covered, [] if is_covered else ["blocking", "cover-ended"])
    shows(stage, "FailopenCoverEnded", "failopen.default.deployment.hook")

    # The Service now depends on a port's name that only the policies give, which is when their order matters.
    run_as_printed(stage, report["undo"])
    expect(stage, False)
    assert not stage.node.kubectl("get", "mutatingadmissionpolicies,clusterroles", "-l", "app.kubernetes.io/name=failopen")
    deploy(stage)
    expect(stage, False)
