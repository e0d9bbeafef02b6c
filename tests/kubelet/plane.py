"""etcd and kube-apiserver from KUBEBUILDER_ASSETS, and a client for them."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

Json = Any
TOKEN = "test-admin"
# The network namespace is our own, so every port in it is free.
PORT = 6443


def asset(name: str) -> str:
    return str(Path(os.environ["KUBEBUILDER_ASSETS"], name))


def wait_for(holds: Callable[[], object], what: str, seconds: float = 60) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with contextlib.suppress(OSError):
            if holds():
                return
        time.sleep(0.1)
    raise TimeoutError(f"gave up waiting for {what}")


@contextlib.contextmanager
def process(arguments: Sequence[str], log: Path) -> Iterator[None]:
    with log.open("wb") as out, subprocess.Popen(arguments, stdout=out, stderr=out) as child:
        try:
            yield
        finally:
            child.kill()


def issue(folder: Path, names: Sequence[str]) -> None:
    """Writes a new CA to ca.crt and ca.key, and a leaf from it to tls.crt and tls.key."""
    request = "openssl req -x509 -noenc -days 7 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1".split()
    leaf = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    leaf += ["-addext", "subjectAltName=" + ",".join(["DNS:hook.default.svc", "IP:127.0.0.1", *names])]
    for name, more in (("ca", []), ("tls", leaf)):
        files = ["-subj", f"/CN={name}", "-out", f"{name}.crt", "-keyout", f"{name}.key"]
        subprocess.run([*request, *files, *more], cwd=folder, check=True, capture_output=True)


@contextlib.contextmanager
def workdir(*names: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        issue(Path(folder), names)
        yield Path(folder)


class Client:
    """An administrator, on one connection."""

    def __init__(self, work: Path) -> None:
        self.port = PORT
        trust = ssl.create_default_context(cafile=work / "ca.crt")
        self.connection = http.client.HTTPSConnection("127.0.0.1", PORT, context=trust, timeout=40)

    def call(self, method: str, path: str, body: Json = None) -> tuple[int, Json]:
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        try:
            self.connection.request(method, path, body and json.dumps(body), headers)
            response = self.connection.getresponse()
            text = response.read()
        except OSError:
            self.connection.close()
            raise
        return response.status, json.loads(text) if text.startswith(b"{") else None


@contextlib.contextmanager
def control_plane(work: Path, flags: Sequence[str]) -> Iterator[Client]:
    (work / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    apiserver = [
        asset("kube-apiserver"), "--etcd-servers=http://127.0.0.1:2379", f"--secure-port={PORT}",
        "--authorization-mode=RBAC", f"--token-auth-file={work / 'tokens'}",
        f"--tls-cert-file={work / 'tls.crt'}", f"--tls-private-key-file={work / 'tls.key'}",
        "--service-account-issuer=https://issuer.example.test", f"--service-account-key-file={work / 'tls.crt'}",
        f"--service-account-signing-key-file={work / 'tls.key'}", *flags,
    ]
    etcd = [asset("etcd"), f"--data-dir={work / 'etcd'}", "--unsafe-no-fsync", "--listen-peer-urls=http://127.0.0.1:2380",
            "--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379"]
    with process(etcd, work / "etcd.log"), process(apiserver, work / "apiserver.log"):
        api = Client(work)
        wait_for(lambda: api.call("GET", "/readyz")[0] == 200, "the apiserver")
        yield api
