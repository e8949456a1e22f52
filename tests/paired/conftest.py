import json
import os
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import psutil
import pytest

# The estimate charges for CPU time, so this costs the same however busy the machine is.
WORK = """
import time

COST = {cost}

def burn(seconds=0.002):
    until = time.thread_time() + seconds * COST
    while time.thread_time() < until:
        pass
"""
ON_THE_CPU = ("--energybench-meter=estimate", "--energybench-max-time=0.3", "--energybench-compare-fail=energy:30%")


class Project:
    """A user's git repository, whose first commit is on main."""

    def __init__(self, pytester, scratch):
        self.pytester, self.path, self.scratch = pytester, pytester.path / "project", scratch
        self.confined = []
        """What a run is started by, to take some rights from it."""
        self.write("pytest.ini", "[pytest]")
        self.git("init", "--initial-branch=main")

    def git(self, *arguments, cwd=None):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *map(str, arguments)]
        return subprocess.check_output(command, cwd=cwd or self.path, text=True).strip()

    def write(self, name, text):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def work(self, cost, name="work.py"):
        return self.write(name, WORK.format(cost=cost))

    def tests(self, source="def test_it(energybench): energybench(work.burn)", imports="work"):
        self.write("test_it.py", f"import os, pytest, time, {imports}\n{textwrap.dedent(source)}")

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "-m", "Change")
        return self.git("rev-parse", "HEAD")

    def arguments(self, *flags, against="main", meter=ON_THE_CPU):
        named = [f"--energybench-against={against}"] * (against is not None)
        return ["--energybench", *named, *meter, f"--benchmark-json={self.pytester.path}/run.out", *flags]

    def environment(self, name):
        """The site-packages of a new virtual environment, which also has all that this one has."""
        venv.create(self.path / name, symlinks=True)
        site = Path(sysconfig.get_path("purelib", vars={"base": self.path / name}))
        (site / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
        return site

    def run(self, *flags, new_process=False, python=None, **more):
        arguments = self.arguments(*flags, **more)
        if python or self.confined:
            result = self.pytester.run(*self.confined, python or sys.executable, "-m", "pytest", *arguments)
        else:
            result = (self.pytester.runpytest_subprocess if new_process else self.pytester.runpytest)(*arguments)
        self.assert_nothing_is_left()
        return result

    def records(self):
        rows = json.loads((self.pytester.path / "run.out").read_text())["benchmarks"]
        return {row["name"]: row["extra_info"]["energybench"] for row in rows}

    def verdicts(self):
        return {name: record.get("verdict") for name, record in self.records().items()}

    def statuses(self):
        return {name: verdict and verdict["status"] for name, verdict in self.verdicts().items()}

    def left_over(self):
        marks = {
            one.pid: (one.info["environ"] or {}).get("ENERGYBENCH_SCRATCH") for one in psutil.process_iter(["environ"])
        }
        running = [pid for pid, mark in marks.items() if mark and mark.startswith(str(self.scratch))]
        return [*running, *self.scratch.glob("energybench-*")]

    def assert_nothing_is_left(self):
        assert self.left_over() == []


@pytest.fixture
def project(pytester, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", None)
    project = Project(pytester, tmp_path)
    monkeypatch.chdir(project.path)
    return project


@pytest.fixture
def dearer(project):
    """A project whose one test costs twice as much as on main, by a change that is not committed."""
    project.work(1)
    project.tests()
    project.commit()
    project.work(2)
    return project


@pytest.fixture
def host(request, project):
    """Confines the project's runs as that kind of host would, and skips if this one cannot seal a base even so."""
    if request.param != "any":
        project.confined = [sys.executable, Path(__file__).with_name("confined.py"), request.param]
        check = "from pytest_energybench.paired.view import choose_seal; print(choose_seal('auto'))"
        chosen = subprocess.run([*project.confined, sys.executable, "-c", check], capture_output=True, text=True).stdout
        if chosen.strip() != {"unprivileged": "mount", "container": "landlock", "old container": ""}[request.param]:
            pytest.skip(f"this kernel cannot stand for the host: {request.param}")
    return request.param
