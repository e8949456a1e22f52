"""The workflows of docs/workflows.md, as they stand there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

DOCS = Path(__file__).parents[2] / "docs"
PAIRED, ONE_RUNNER = re.findall(r"```yaml\n(.*?)```", (DOCS / "workflows.md").read_text(), re.DOTALL)

# The estimate charges for CPU time, so this costs the same however busy the machine is.
TEST = """
import time

def burn():
    end = time.process_time() + {seconds}
    while time.process_time() < end:
        pass

def test_burn(energybench):
    energybench(burn)
"""


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
@pytest.mark.parametrize("workflow", [PAIRED, ONE_RUNNER], ids=["paired", "one_runner"])
def test_actionlint_finds_nothing(workflow, tmp_path):
    # As a local action, whose inputs it checks too.
    subprocess.run(["git", "init", tmp_path], check=True)
    shutil.copy(DOCS.parent / "action.yml", tmp_path)
    (tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".github/workflows/energy.yml").write_text(workflow.replace("OWNER/pytest-energybench@main", "./"))
    linted = subprocess.run(["actionlint"], cwd=tmp_path, text=True, capture_output=True)
    assert (linted.returncode, linted.stdout) == (0, "")


class Runner:
    """A repository, and as much of a GitHub runner as the workflows use."""

    def __init__(self, root):
        self.root, self.repository, self.jobs = root, root / "repository", 0
        self.repository.mkdir()
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith(("GIT", "PYTEST"))}
        self.environment |= {"HOME": str(root), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.git("init", "--initial-branch=main")
        (self.repository / "pytest.ini").write_text("[pytest]\nenergybench_meter=estimate\nenergybench_max_time=0.3\n")
        self.commit(0.004)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.check_output(command, cwd=self.repository, env=self.environment, text=True).strip()

    def commit(self, seconds):
        (self.repository / "test_work.py").write_text(TEST.format(seconds=seconds))
        self.git("add", "pytest.ini", "test_work.py")
        self.git("commit", "-m", f"Burn for {seconds} s")

    def pull_request(self, seconds):
        self.git("checkout", "--detach", "main")
        self.commit(seconds)
        head = self.git("rev-parse", "HEAD")
        self.git("checkout", "--detach", "main")
        self.git("merge", "--no-ff", "-m", "Merge", head)

    def run(self, workflow, event, labels=()):
        """Whether the job passed, and its summary."""
        self.jobs += 1
        temporary, passed = self.root / f"job {self.jobs}", True
        temporary.mkdir()
        environment = self.environment | {
            "RUNNER_TEMP": str(temporary),
            "GITHUB_STEP_SUMMARY": str(temporary / "summary"),
            "GITHUB_SHA": self.git("rev-parse", "HEAD"),
            "GITHUB_REPOSITORY": "owner/name",
            "GITHUB_BASE_REF": "main" * (event == "pull_request"),
        }
        for step in steps_of(workflow, labels):
            due = step.get("if") == "always()" or (
                passed and step.get("if") in (None, f"github.event_name == '{event}'")
            )
            if due and "run" in step and not step["run"].startswith("pip install"):
                own = step.get("env", {})
                done = subprocess.run(["bash", "-ec", step["run"]], cwd=self.repository, env=environment | own)
                passed &= done.returncode == 0
        return passed, (temporary / "summary").read_text()


def steps_of(workflow, labels):
    """With expressions evaluated."""
    for step in yaml.safe_load(workflow)["jobs"]["energy"]["steps"]:
        yield step | {"env": {key: by_label(text, labels) for key, text in step.get("env", {}).items()}}


def by_label(expression, labels):
    label, present, absent = re.findall(r"'([^']*)'", expression)
    return present if label in labels else absent


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


@pytest.mark.thorough
def test_one_runner_needs_main_first_and_then_accepts_a_labelled_change(runner):
    assert runner.run(ONE_RUNNER, "pull_request") == (False, "No energy report. See the log.\n")
    assert runner.run(ONE_RUNNER, "push")[0]
    runner.pull_request(0.012)
    passed, summary = runner.run(ONE_RUNNER, "pull_request", labels=["energy-accepted"])
    assert passed
    assert "against 0001_main: 1 accepted" in summary
    assert len(list(runner.root.glob(".energybench/owner/name/*/*.json"))) == 1
