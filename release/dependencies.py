#!/usr/bin/env python3
"""Usage: dependencies.py notices|sbom TRIPLE. Prints what is linked into failopen for that target.

`notices` is the text of their licences, and `sbom` is CycloneDX. Neither has a time or a path, so both are reproducible.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

LICENCE_FILE = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)([-._].*)?", re.IGNORECASE)


@dataclass(frozen=True, order=True)
class Component:
    name: str
    version: str
    licence: str
    purl: str
    texts: tuple[Path, ...]
    sha256: str | None = None


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def crates(triple: str) -> tuple[dict[str, Component], dict[str, set[str]]]:
    """By package URL: each crate, with failopen first, and what each depends on.

    `cargo metadata` also has what only the tests' features turn on, so `cargo tree` says which crates count.
    """
    metadata = json.loads(output_of("cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={triple}"))
    packages = {(each["name"], each["version"]): each for each in metadata["packages"]}
    checksums = {(each["name"], each["version"]): each.get("checksum") for each in tomllib.loads(Path("Cargo.lock").read_text())["package"]}
    tree = output_of("cargo", "tree", "--locked", "--color=never", f"--target={triple}", "--edges=normal,no-proc-macro", "--prefix=depth")
    found: dict[str, Component] = {}
    needs: dict[str, set[str]] = defaultdict(set)
    parents: list[str] = []
    for depth, name, version in re.findall(r"^(\d+)(\S+) v(\S+)", tree, re.MULTILINE):
        package, purl = packages[name, version], f"pkg:cargo/{name}@{version.replace('+', '%2B')}"
        # A -sys crate has the licence of its C library in a folder further down.
        files = Path(package["manifest_path"]).parent.rglob("*") if int(depth) else ()
        texts = tuple(sorted(path for path in files if LICENCE_FILE.fullmatch(path.name) and path.is_file() and path.suffix != ".rs"))
        found[purl] = Component(name, version, package["license"].replace("/", " OR "), purl, texts, checksums[name, version])
        parents[int(depth):] = [purl]
        if int(depth):
            needs[parents[-2]].add(purl)
    return found, needs


def runtime(triple: str) -> list[Component]:
    """What the toolchain links in: Rust's standard library, and on Linux the C library and GCC's runtime."""
    rust = output_of("rustc", "--version").split()[1]
    found = [Component("rust-std", rust, "MIT OR Apache-2.0", f"pkg:generic/rust-std@{rust}", ())]
    if "linux" not in triple:
        return found
    compiler, licences = f"{triple.split('-')[0]}-linux-gnu-gcc", Path("/usr/share/common-licenses")
    for name, library, licence, text in [
        ("glibc", "libc.a", "LGPL-2.1-or-later", "LGPL-2.1"),
        ("libgcc", "libgcc.a", "GPL-3.0-or-later WITH GCC-exception-3.1", "GPL-3"),
    ]:
        path = Path(output_of(compiler, f"-print-file-name={library}").strip()).resolve()
        owner = output_of("dpkg", "--search", str(path)).split(": ")[0]
        package, version = output_of("dpkg-query", "--show", "--showformat=${Package} ${Version}", owner).split()
        purl = f"pkg:deb/debian/{package}@{version.replace('+', '%2B')}"
        found.append(Component(name, version, licence, purl, (Path("/usr/share/doc", package, "copyright"), licences / text)))
    return found


def notices(components: list[Component]) -> str:
    users: dict[str, list[str]] = defaultdict(list)
    for component in components:
        for text in dict.fromkeys(path.read_text(errors="replace").strip() for path in component.texts):
            users[text].append(component.name)
    listed = [f"{each.name} {each.version}: {each.licence}" for each in components]
    heading = (
        "failopen includes this software. The texts that come with it follow, each once.\n"
        "Crates have their source on crates.io, and the C libraries in Debian, under these versions.\n"
        "To link failopen with another C library, build it from its source."
    )
    sections = [f"{'=' * 80}\n{', '.join(names)}\n{'=' * 80}\n\n{text}" for text, names in users.items()]
    return "\n\n".join([heading, "\n".join(listed), *sections])


def sbom(root: Component, components: list[Component], needs: dict[str, set[str]]) -> str:
    def describe(component: Component, kind: str) -> dict[str, object]:
        return {
            "type": kind, "bom-ref": component.purl, "name": component.name, "version": component.version,
            "purl": component.purl, "licenses": [{"expression": component.licence}],
            **({"hashes": [{"alg": "SHA-256", "content": component.sha256}]} if component.sha256 else {}),
        }

    return json.dumps({
        "bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1,
        "metadata": {"component": describe(root, "application")},
        "components": [describe(each, "library") for each in components],
        "dependencies": [{"ref": each.purl, "dependsOn": sorted(needs[each.purl])} for each in [root, *components]],
    }, indent=2)


def main(arguments: list[str]) -> None:
    if len(arguments) != 2 or arguments[0] not in ("notices", "sbom"):
        sys.exit(__doc__)
    form, triple = arguments
    (found, needs), linked = crates(triple), runtime(triple)
    root, *others = found.values()
    needs[root.purl].update(each.purl for each in linked)
    components = sorted([*others, *linked])
    print(notices(components) if form == "notices" else sbom(root, components, needs))


if __name__ == "__main__":
    main(sys.argv[1:])
