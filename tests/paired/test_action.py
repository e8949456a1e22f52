"""The action, run by the real `act` on a clone as actions/checkout leaves it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

ACTION = Path(__file__).parents[2] / "action.yml"
pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not shutil.which("act"), reason="needs act on PATH")]

CHECKOUT = """
git init -q "$FOLDER" && cd "$FOLDER" && git remote add origin "$UPSTREAM"
git fetch -q --no-tags --depth=1 origin "$COMMIT" && git checkout -q --force FETCH_HEAD
git submodule -q update --init --depth=1
"""
GIT_CONFIG = '[protocol "file"]\nallow = always\n[uploadpack]\nallowAnySHA1InWant = true\n'
NO_COMMIT = "0" * 40


@pytest.fixture
def hub(project, monkeypatch):
    """The repository as GitHub holds it. The branch `change` triples the cost, and then has a harmless commit."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(project.write("../gitconfig", GIT_CONFIG)))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTEST_ADDOPTS")
    library = project.path.parent / "library"
    project.git("init", "-q", library)
    for version in "12":
        project.git("commit", "--allow-empty", "-m", version, cwd=library)
    project.git("submodule", "add", library.as_uri(), "library")
    project.git("checkout", "HEAD~", cwd=project.path / "library")
    project.write("pytest.ini", "[pytest]\nenergybench_meter = estimate\nenergybench_max_time = 0.3")
    project.work(1)
    project.tests()
    project.commit()
    project.commit()
    project.git("checkout", "-b", "change")
    project.work(3)
    project.git("checkout", "-", cwd=project.path / "library")
    project.commit()
    project.commit()
    project.git("checkout", "main")
    return project


def act(hub, event, payload, commit="change", before_it="", **inputs):
    """Whether the job passed, and all that it printed."""
    folder = hub.path.parent / "workflow"
    (folder / ".github/actions/energy").mkdir(parents=True, exist_ok=True)
    (folder / ".github/workflows").mkdir(exist_ok=True)
    shutil.copy(ACTION, folder / ".github/actions/energy")
    steps = [
        {"run": f"mkdir -p .github && cp -r {folder}/.github/actions .github\n{CHECKOUT}{before_it}"},
        {"uses": "./.github/actions/energy", "with": {"threshold": "energy:50%", "working-directory": "code"} | inputs},
    ]
    variables = {"FOLDER": "code", "UPSTREAM": hub.path.as_uri(), "COMMIT": hub.git("rev-parse", commit)}
    workflow = {"on": event, "jobs": {"energy": {"runs-on": "linux", "env": variables, "steps": steps}}}
    (folder / ".github/workflows/energy.yml").write_text(yaml.safe_dump(workflow))
    (folder / "event.json").write_text(json.dumps({"repository": {"default_branch": "main"}} | payload))
    command = [
        "act",
        event,
        "-e",
        "event.json",
        "-P",
        "linux=-self-hosted",
        "--action-offline-mode",
        "--no-cache-server",
    ]
    variables = os.environ | {"ACT_DISABLE_VERSION_CHECK": "1", "XDG_CONFIG_HOME": str(folder)}
    done = subprocess.run(
        command, cwd=folder, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    return done.returncode == 0, done.stdout


def pull_request(*labels):
    refs = {"base": {"ref": "main"}, "head": {"ref": "change"}}
    return {"pull_request": {"number": 1, "labels": [{"name": name} for name in labels], **refs}}


EVENTS = {
    "pull request": ("pull_request", lambda hub: pull_request(), "main"),
    "push": ("push", lambda hub: {"before": hub.git("rev-parse", "main~")}, "main~"),
    "first push": ("push", lambda hub: {"before": NO_COMMIT}, "main"),
    "forced push": ("push", lambda hub: {"before": "1" * 40}, "main"),
    "merge queue": ("merge_group", lambda hub: {"merge_group": {"base_sha": hub.git("rev-parse", "main~")}}, "main~"),
    "manual run": ("workflow_dispatch", lambda hub: {}, "main"),
}


@pytest.mark.parametrize(("event", "payload", "base"), EVENTS.values(), ids=EVENTS)
def test_each_event_is_compared_with_its_base(hub, event, payload, base):
    passed, said = act(hub, event, payload(hub))
    assert not passed
    assert re.search(
        rf"Summary.*Energy gate failed against \S* ?\(?{hub.git('rev-parse', base)[:7]}\)?: 1 regressed", said, re.S
    ), said


def test_a_label_lets_the_change_through_in_a_container_with_a_build_and_shared_data(hub):
    as_in_a_container = 'echo data > data.bin; echo GIT_TEST_ASSUME_DIFFERENT_OWNER=1 >> "$GITHUB_ENV"'
    inputs = {"against-build": "test -s data.bin", "against-share": "nothing/*\n*.bin\n", "python": sys.executable}
    passed, said = act(hub, "pull_request", pull_request("energy-accepted"), before_it=as_in_a_container, **inputs)
    assert passed, said
    assert "built the base" in said
    assert "1 accepted" in said


@pytest.mark.parametrize(
    ("event", "inputs", "error"),
    [
        ("pull_request_target", {}, "is the commit that is checked out"),
        ("pull_request", {"against": "HEAD"}, "is the commit that is checked out"),
        ("pull_request", {"against": "nowhere"}, "nowhere, cannot be found"),
    ],
)
def test_a_base_that_can_show_no_change_is_an_error(hub, event, inputs, error):
    passed, said = act(hub, event, pull_request(), commit="main", **inputs)
    assert not passed
    assert re.search(f"Summary.*ERROR: .*{error}", said, re.S), said


SERVER = """
import os, subprocess, sys, time
engine = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], env={})  # as one with a new title
open(os.environ["ENGINE"], "w").write(str(engine.pid))
time.sleep(120)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_cancelled_job_leaves_no_process(hub, ending):
    """act cancels otherwise than GitHub's runner, which signals the step's shell and then kills all that it marked."""
    hub.write("server.py", SERVER)
    hub.write("chat.energy.yaml", 'server: {command: ["{python}", server.py, "{port}"]}\ndataset: aienergyscore\nn: 2')
    hub.commit()
    engine, mark = hub.write("../engine", ""), str(hub.scratch)
    variables = {"RUNNER_TRACKING_ID": mark, "RUNNER_TEMP": mark, "ENGINE": str(engine)}
    variables |= {"AGAINST": "HEAD~", "THRESHOLD": "energy:50%", "ARGUMENTS": "chat.energy.yaml test_it.py"}
    script = yaml.safe_load(ACTION.read_text())["runs"]["steps"][0]["run"]
    with subprocess.Popen(["bash", "-eo", "pipefail", "-c", script], env=os.environ | variables) as step:
        while not engine.read_text():
            assert step.poll() is None
            time.sleep(0.1)
        family = psutil.Process(step.pid).children(recursive=True)
        step.send_signal(ending)
    for process in family:
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RUNNER_TRACKING_ID") == mark:
                process.kill()
    assert int(engine.read_text()) in [one.pid for one in family]
    _, alive = psutil.wait_procs(family, timeout=20)
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []
