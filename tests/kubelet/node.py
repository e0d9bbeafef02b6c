"""A real one-node cluster: apiserver, controllers, scheduler, kubelet, containerd and kube-proxy.

It lives in network, mount and process namespaces of its own, with no route out, and ends with the script. The
machine's cgroups and kernel settings are read-only to it, so resource limits are accepted but not enforced.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from plane import TOKEN, Client, Json, asset, control_plane, process, wait_for, workdir

NODE_ADDRESS, PODS, SERVICES = "198.18.0.1", "198.18.0.0/24", "198.19.0.0/24"
SOCKET = "/run/containerd/containerd.sock"


def isolate() -> None:
    """Runs this script again inside new namespaces. Call it first."""
    if os.getpid() != 1:
        flags = "--net --mount --uts --pid --fork --mount-proc --kill-child"
        os.execvp("unshare", ["unshare", *flags.split(), sys.executable, *sys.argv])
    subprocess.run(["bash", "-ec", f"""
        for path in $(findmnt -rn -t cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro "$path"; done
        for path in /proc/sys/kernel /proc/sys/vm /proc/sys/fs /sys/module; do mount --bind -o ro "$path" "$path"; done
        for path in /run /var/log /var/lib /opt; do mount -t tmpfs none "$path"; done
        # The kubelet insists on writing these, so it gets plain files in their place.
        for name in vm/overcommit_memory kernel/panic kernel/panic_on_oops; do
            echo 0 > "/run/$(basename $name)" && mount --bind "/run/$(basename $name)" "/proc/sys/$name"
        done
        mount --make-rshared /
        hostname node
        ip link set lo up
        ip link add cni0 type bridge
        ip address add {NODE_ADDRESS}/24 dev cni0
        ip link set cni0 up
        ip route add default dev cni0
    """], check=True)


def program(path: str, at: str) -> dict[str, str]:
    """A program and the libraries that it loads, as {path in the image: path here}."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", path], capture_output=True, text=True).stdout)
    return {at: path, **{library: library for library in libraries}}


def _tar(members: dict[str, bytes]) -> bytes:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def load_image(name: str, files: dict[str, str], entrypoint: list[str], user: str = "65532:65532") -> None:
    """Makes a one-layer image from local files and folders. Use it as `localhost/NAME:test`."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
        for inside, here in files.items():
            archive.add(here, inside.lstrip("/"))
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine], "os": "linux",
        "config": {"Entrypoint": entrypoint, "User": user, "Env": ["PATH=/"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [f"localhost/{name}:test"], "Layers": ["layer.tar"]}]
    image = _tar({"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode(),
                  "layer.tar": layer.getvalue()})
    import_image(image)


def import_image(archive: bytes) -> None:
    subprocess.run(["ctr", "-a", SOCKET, "-n", "k8s.io", "images", "import", "-"], input=archive, check=True, stdout=subprocess.PIPE)


@dataclass
class Node:
    work: Path
    api: Client

    def kubectl(self, *arguments: str, input: str | None = None) -> str:
        argv = [asset("kubectl"), f"--kubeconfig={self.work / 'admin.json'}", *arguments]
        ran = subprocess.run(argv, input=input, capture_output=True, text=True, timeout=150)
        if ran.returncode:
            raise RuntimeError(f"kubectl {' '.join(arguments)}: {ran.stderr}")
        return ran.stdout


def _configure(work: Path, port: int) -> None:
    def write(name: str, value: Json) -> None:
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text(value if isinstance(value, str) else json.dumps(value))

    write("admin.json", {
        "apiVersion": "v1", "kind": "Config", "current-context": "rig",
        "clusters": [{"name": "rig", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(work / "ca.crt")}}],
        "users": [{"name": "rig", "user": {"token": TOKEN}}],
        "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
    })
    write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [{
        "type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": PODS, "gateway": NODE_ADDRESS},
    }]})
    # In rootless mode, runc goes on without a cgroup when it cannot make one.
    write("runc", '#!/bin/sh\nexec runc --rootless=true "$@"\n')
    (work / "runc").chmod(0o755)
    write("containerd.toml", f"""version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/pause:test"
        disable_cgroup = true
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{work / 'cni'}" }}
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        options = {{ BinaryName = "{work / 'runc'}" }}
    """)
    write("kubelet.json", {
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{SOCKET}", "address": NODE_ADDRESS, "resolvConf": "",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"}, "volumePluginDir": "/var/lib/volume-plugins",
        "cgroupsPerQOS": False, "enforceNodeAllocatable": [], "failSwapOn": False, "failCgroupV1": False,
        "makeIPTablesUtilChains": False, "localStorageCapacityIsolation": False,
        "featureGates": {"KubeletInUserNamespace": True},
    })


@contextlib.contextmanager
def node() -> Iterator[Node]:
    """Starts the cluster . Each component's log is in `work`."""
    with workdir(f"IP:{NODE_ADDRESS}", f"IP:{SERVICES[:-4]}1") as work, contextlib.ExitStack() as stack:
        api = stack.enter_context(control_plane(work, [
            "--bind-address=0.0.0.0", f"--advertise-address={NODE_ADDRESS}", "--endpoint-reconciler-type=lease",
            f"--service-cluster-ip-range={SERVICES}", "--kubelet-preferred-address-types=InternalIP",
            "--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ]))
        _configure(work, api.port)
        login = f"--kubeconfig={work / 'admin.json'}"

        def start(path: str, *flags: str) -> None:
            stack.enter_context(process([path, *flags], work / f"{Path(path).name}.log"))

        start("containerd", f"--config={work / 'containerd.toml'}")
        wait_for(lambda: os.path.exists(SOCKET), "containerd")
        load_image("pause", program("/bin/sleep", "/sleep"), ["/sleep", "infinity"])
        alone = ["--leader-elect=false", "--secure-port=0"]
        start(asset("kube-controller-manager"), login, *alone, f"--root-ca-file={work / 'ca.crt'}")
        start(asset("kube-scheduler"), login, *alone)
        start(asset("kubelet"), login, f"--config={work / 'kubelet.json'}", f"--node-ip={NODE_ADDRESS}")
        start(asset("kube-proxy"), login, "--proxy-mode=nftables", f"--cluster-cidr={PODS}", "--conntrack-max-per-core=0",
              "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0", "--oom-score-adj=0")

        def ready() -> bool:
            status, found = api.call("GET", "/api/v1/nodes/node")
            account, _ = api.call("GET", "/api/v1/namespaces/default/serviceaccounts/default")
            return status == account == 200 and not found["spec"].get("taints")

        try:
            wait_for(ready, "the node", 60)
        except TimeoutError:
            print((work / "kubelet.log").read_text()[-3000:], file=sys.stderr)
            raise
        yield Node(work, api)
