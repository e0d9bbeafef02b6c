"""Runs every command of docs/quickstart.md, as it is written and in one shell, starting from the release's files."""

from __future__ import annotations

import json
import re
import shutil

from stage import Stage

# In place of the time that a person takes between two commands, in which old pods go and kube-proxy follows.
# `settled PATTERN` waits until a dry run of the page's pod says so.
PAUSE = """
settled() {
  for _ in $(seq 150); do
    [ "$(kubectl -n failopen-example get pods -l app=example-webhook -o name | wc -l)" = 1 ] &&
      [[ $(kubectl -n failopen-example run probe --image=none --labels=misbehave=bad-patch --dry-run=server 2>&1) =~ $1 ]] && return
    sleep 0.2
  done
  return 1
}
"""
KINDS = "namespaces,clusterroles,clusterrolebindings,mutatingwebhookconfigurations"


def script_of(page: str) -> tuple[str, list[str]]:
    """The page's commands, and the lines that it shows as their output, each up to its first ellipsis."""
    script, shown = ["set -eo pipefail", PAUSE], []
    for language, block in re.findall(r"```(sh|console)\n(.*?)```", page, re.S):
        if language == "sh":
            script.append(block)
            continue
        for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
            shown += [line.split("…")[0].strip() for line in output.splitlines()]
            is_refused = output.startswith("Error")
            if " run " in command:
                script.append("settled " + ("^Error.*missing" if is_refused else "^Warning:.failopen"))
            script.append(f"if {command}; then exit 1; fi" if is_refused else command)
    return "\n".join(script), shown


def objects(stage: Stage) -> set[str]:
    return set(stage.node.kubectl("get", KINDS, "-o", "name").split())


def quickstart(stage: Stage) -> None:
    # The other scenarios' hook would be called for the page's pod too.
    stage.node.kubectl("delete", "mutatingwebhookconfiguration/hook")
    before, downloads = objects(stage), stage.node.work / "downloads"
    shutil.copytree(stage.release.folder, downloads)
    page = (stage.release.unpacked / "docs/quickstart.md").read_text()
    platform = stage.release.unpacked.name.split("-", 2)[2]
    script, shown = script_of(page.replace("linux-amd64", platform))
    undo, last = script.rstrip().rsplit("\n", 1)
    assert last == "kubectl delete -f webhook.yaml", last

    # The page must put failopen on the PATH by itself. Before the example goes, it must be as it was first applied.
    ran = stage.shell(f"""PATH=${{PATH#*:}}; cd {downloads}\n{undo}
        kubectl diff -f webhook.yaml
        kubectl -n failopen-example get deployment,service -o json > {downloads}/restored.json
        {last}""")
    assert ran.returncode == 0, ran.stdout
    assert shown and all(line in ran.stdout for line in shown), ([line for line in shown if line not in ran.stdout], ran.stdout)
    restored = json.dumps(json.loads((downloads / "restored.json").read_text())["items"])
    assert not re.search(r"failopen(?!-example)", restored), restored
    assert objects(stage) == before
