#!/usr/bin/env python3
"""Fills fuzz/corpus with first inputs for each target, from the tests' cases."""

import base64
import json
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def write(target: str, inputs: list[bytes]) -> None:
    folder = ROOT / "fuzz" / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    for index, content in enumerate(inputs):
        if len(content) < 8192:
            (folder / f"seed-{index}").write_bytes(content)


def patch_of(answer: bytes) -> bytes:
    try:
        return base64.b64decode(json.loads(answer)["response"]["patch"])
    except (ValueError, KeyError, TypeError):
        return b"[]"


def main() -> None:
    cases = [json.loads(line) for line in (ROOT / "tests/cases/recorded.jsonl").read_text().splitlines()]
    answers = [base64.b64decode(case["response_base64"]) for case in cases]
    write("envelope", answers + [case["request"].encode() for case in cases[::20]])
    write("patch", [bytes([pick]) + patch_of(answer) for answer in answers for pick in range(0, 28, 2)])
    write("quantity", [b"100m", b"1.5Gi", b"-12e6", b"9223372036854775807Ei"])
    write("rules", [
        b"- {operations: [CONNECT], resources: [pods/*], apiGroups: [''], namespaces: [a], policy: Ignore}",
        b'[{"finalizerRemoval": true, "errorCodes": "400-599", "paths": ["/*"], "policy": "Fail"}]',
        b"- objectSelector: {matchLabels: {a: b}, matchExpressions: [{key: k, operator: In, values: [v]}]}\n"
        b"  policy: Ignore",
    ])
    write("inject", [(ROOT / f"tests/manifests/{name}.yaml").read_bytes() for name in ("operator", "chart")])


if __name__ == "__main__":
    main()
