"""Usage: scenarios.py RELEASE [NAME-PREFIX...]. Each scenario starts from the webhook with no sidecar."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from fleet import fleet
from node import import_image, isolate, node
from plane import Json, wait_for
from quickstart import quickstart
from recovery import recovery
from runbooks import runbooks
from stage import Release, Stage

ENFORCE = "pod-security.kubernetes.io/enforce"


def audit(stage: Stage) -> tuple[bool, list[str]]:
    """Whether the hook is covered, and the findings, going by the command that the help gives."""
    kinds = re.findall(r"kubectl get (\S+) -A", stage.failopen("", "audit", "--help").replace("\\\n", ""))[0]
    found = json.loads(stage.failopen(stage.node.kubectl("get", kinds, "-A", "-o", "yaml"), "audit", "-o", "json"))
    return found["hooks"][0]["covered"], [finding["id"] for finding in found["findings"]]


def failed_pre_stops(stage: Stage) -> list[str]:
    return [event["message"] for event in stage.list("events") if event["reason"] == "FailedPreStopHook"]


def lifecycle(stage: Stage, *flags: str) -> None:
    injected = stage.inject(stage.manifests(), *flags)
    stage.apply(injected)
    stage.expect("bad-patch", "failopen: the webhook sent a bad patch")
    assert stage.exec("status").splitlines()[0].endswith(": serving")
    assert audit(stage) == (True, [])
    with stage.losing_no_call():
        stage.node.kubectl("rollout", "restart", "deployment/hook")
        stage.settle()
        stage.apply(stage.failopen(injected, "uninject"))
    stage.expect("bad-patch", "doc is missing path")
    assert not failed_pre_stops(stage)


def sidecar(stage: Stage) -> None:
    lifecycle(stage)


def native(stage: Stage) -> None:
    lifecycle(stage, "--native")


def keep_port(stage: Stage) -> None:
    lifecycle(stage, "--keep-port", "--ca-secret=authority")


def in_cluster(stage: Stage) -> None:
    stage.apply(stage.manifests("Ignore"))
    assert audit(stage) == (False, ["uncovered"])
    stage.apply(stage.inject(stage.manifests("Ignore"), "--cluster", "--set=CHECKS=admit"))

    def has_schema() -> bool:
        stage.write("good-patch")
        proxy = "/api/v1/namespaces/default/pods/{}:19090/proxy/metrics"
        names = [pod["metadata"]["name"] for pod in stage.list("pods")]
        return any("failopen_schemas_loaded 1" in stage.node.kubectl("get", "--raw", proxy.format(name)) for name in names)

    wait_for(has_schema, "the cluster's schema")
    # The hook is Ignore, and failopen knows it.
    wait_for(lambda: stage.write("bad-patch") and any("allowed (patch_apply)" in stage.exec("status", workload=pod["metadata"]["name"]) for pod in stage.list("pods")), "an allow")


def host_network(stage: Stage) -> None:
    documents = [json.loads(line) for line in stage.manifests().splitlines()]
    spec = next(each for each in documents if each["kind"] == "Deployment")["spec"]
    # The one node has each port only once.
    spec["replicas"], spec["template"]["spec"]["hostNetwork"] = 1, True
    stage.node.kubectl("delete", "deployment/hook", "--cascade=foreground")
    stage.node.kubectl("label", "--overwrite", "namespace/default", f"{ENFORCE}=privileged")
    # The rule that a kubelet adds by default, which this one is told not to. It keeps other addresses from loopback.
    subprocess.run(["nft", "-f", "-"], text=True, check=True, input="""table ip kubelet {
        chain firewall { type filter hook output priority 0; ip saddr != 127.0.0.0/8 ip daddr 127.0.0.0/8 drop; }
    }""")
    stage.apply(stage.inject("".join(json.dumps(each) + "\n" for each in documents)))
    stage.expect("bad-patch", "failopen: the webhook sent a bad patch")
    assert_no_peer_is_loopback(stage)
    subprocess.run(["nft", "delete", "table", "ip", "kubelet"], check=True)
    stage.node.kubectl("delete", "deployment/hook", "--cascade=foreground")
    assert not failed_pre_stops(stage)
    stage.node.kubectl("label", "--overwrite", "namespace/default", f"{ENFORCE}=restricted")


def pids(*arguments: str) -> list[int]:
    """The node's processes that have this command line. Its namespace holds only what this script started."""
    def matches(folder: Path) -> bool:
        with contextlib.suppress(OSError):
            return (folder / "cmdline").read_text().split("\0")[:len(arguments)] == list(arguments)
        return False

    return [int(folder.name) for folder in Path("/proc").glob("[0-9]*") if matches(folder)]


def assert_no_peer_is_loopback(stage: Stage) -> None:
    """Going by the kernel's table of the webhook's connections, where 9443 is 24E3 and 01 is ESTABLISHED."""
    stage.expect("good-patch", "patched")
    rows = [line.split() for pid in pids("/webhook") for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()]
    peers = [row[2] for row in rows if row[1].endswith(":24E3") and row[3] == "01"]
    assert peers and not any(peer.split(":")[0].endswith("7F") for peer in peers), peers


def frozen(stage: Stage) -> None:
    """Prints how long a sidecar that has stopped running gets calls, and how long until it is replaced."""
    stage.apply(stage.inject(stage.manifests()))
    assert_no_peer_is_loopback(stage)

    def sidecars() -> list[Json]:
        return [each for pod in stage.list("pods") for each in pod["status"]["containerStatuses"] if each["name"] == "failopen"]

    for restarts, pid in enumerate(pids("/failopen"), 1):
        os.kill(pid, signal.SIGSTOP)
        stopped = time.monotonic()
        wait_for(lambda: not all(each["ready"] for each in sidecars()), "the pod to be unready", 15)
        unready = time.monotonic() - stopped
        wait_for(lambda: sum(each["restartCount"] for each in sidecars() if each["ready"]) == restarts, "a new sidecar", 45)
        print(f"frozen: unready after {unready:.1f} s, and replaced after {time.monotonic() - stopped:.1f} s", flush=True)
    assert [each["restartCount"] for each in sidecars()] == [1, 1]
    stage.expect("bad-patch", "failopen: the webhook sent a bad patch")


def can_dial(stage: Stage) -> bool:
    try:
        return "succeeds" in stage.exec("status", "--dial", workload="deployment/hook-failopen")
    except RuntimeError as error:
        assert "A dial to the webhook fails" in str(error), error
        return False


def standalone(stage: Stage) -> None:
    flags = ["--standalone", "--set=RULES=[{policy: Ignore}]"]
    stage.apply(stage.inject(stage.manifests(), *flags))
    assert audit(stage) == (False, ["not-switched"])
    # This cluster has no DNS, so failopen is Ready and cannot reach the webhook.
    stage.settle("hook-failopen")
    assert not can_dial(stage)
    address = stage.node.kubectl("get", "service/hook-upstream", "-o", "jsonpath={.spec.clusterIP}")
    aliases = {"spec": {"template": {"spec": {"hostAliases": [{"ip": address, "hostnames": ["hook-upstream.default.svc"]}]}}}}
    stage.node.kubectl("patch", "deployment/hook-failopen", "-p", json.dumps(aliases))
    stage.settle("hook-failopen")
    assert can_dial(stage)
    stage.apply(stage.inject(stage.manifests(), *flags, "--switch-service"))
    stage.node.kubectl("scale", "deployment/hook", "--replicas=0")
    stage.settle()
    stage.expect("good-patch", "unchanged")
    stage.node.kubectl("scale", "deployment/hook", "--replicas=2")
    stage.expect("deny", "denied on request")
    stage.node.kubectl("delete", "deployment/hook-failopen")


SCENARIOS = [quickstart, sidecar, native, keep_port, in_cluster, fleet, recovery, runbooks, frozen, host_network, standalone]


def main(folder: str, *prefixes: str) -> None:
    isolate()
    with node() as cluster:
        for image in Path(folder).glob("*.oci.tar"):
            import_image(image.read_bytes())
        cluster.kubectl("label", "namespace", "default", f"{ENFORCE}=restricted")
        authority = [f"--from-file={cluster.work / name}" for name in ("ca.crt", "ca.key")]
        cluster.kubectl("create", "secret", "generic", "authority", *authority)
        stage = Stage(cluster, Release.unpack(Path(folder), cluster.work))
        chosen = [scenario for scenario in SCENARIOS if scenario.__name__.startswith(prefixes or "")]
        assert chosen, f"no scenario starts with {prefixes}"
        for scenario in chosen:
            started = time.monotonic()
            stage.apply(stage.manifests())
            stage.expect("good-patch", "patched")
            scenario(stage)
            print(f"{scenario.__name__}: ok, in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
