"""Which code the base is, and that it really runs that code."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.paired.checkout import KEPT_BASES, KeptBase, find_checkout

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checked_out(project, wanted):
    with contextlib.ExitStack() as cleanup:
        KeptBase(wanted, cleanup).export(find_checkout(wanted, project.path, project.path), project.scratch / "base")
    return project.scratch / "base"


def test_a_branch_means_the_merge_base_and_a_commit_itself(project):
    project.write("cost", "where they parted")
    project.commit()
    project.git("branch", "feature")
    project.write("cost", "later on main")
    tip = project.commit()
    project.git("checkout", "feature")
    project.write("cost", "not committed")
    project.git("add", "cost")
    before = files_in(project.path)
    assert (checked_out(project, "main") / "cost").read_text() == "where they parted"
    assert (checked_out(project, tip) / "cost").read_text() == "later on main"
    assert files_in(project.path) == before


def test_a_submodule_is_at_the_bases_commit(project):
    library = project.path / "library"
    project.write("library/cost", "old")
    for command in (["init"], ["add", "."], ["commit", "-m", "Old"]):
        project.git(*command, cwd=library)
    project.commit()
    project.write("library/cost", "new")
    project.git("commit", "-am", "New", cwd=library)
    assert (checked_out(project, "main") / "library/cost").read_text() == "old"


@pytest.mark.parametrize("wanted", ["origin/main", "main"])
def test_the_command_for_a_shallow_clone_fetches_what_is_missing(project, wanted):
    parted = project.commit()
    project.git("checkout", "-b", "feature")
    project.commit()
    clone = project.path.parent / "clone"
    project.git("clone", "--depth=1", project.path.as_uri(), clone)
    with pytest.raises(EnergybenchError, match="git fetch") as caught:
        find_checkout(wanted, clone, clone)
    subprocess.run(str(caught.value).split("`")[1], shell=True, cwd=clone, check=True)
    assert parted[:7] in find_checkout(wanted, clone, clone).name


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--energybench-against=nowhere"], "=nowhere: it is no folder, and no revision*git fetch*Choose from: *main*"),
        (["--energybench-against=mian"], "no revision*Did you mean 'main'?"),
        (["--energybench-against=--all"], "it is no folder, and no revision"),
        (["--energybench-against="], "it is empty, perhaps because a variable is not set"),
        (["--energybench-against=work"], "both a folder and a revision"),
        (["--benchmark-compare"], "each name a baseline"),
        (["--benchmark-disable"], "switches measuring off"),
        (["--energybench-against-python=nowhere/python"], "no such program"),
        (["--energybench-against-python=true"], "is no working Python"),
        (["--energybench-against-seal=mounts"], "Did you mean 'mount'"),
        (["--energybench-against=.", "--energybench-against-build=make"], "the base is your own tree"),
        (["--energybench-against-timeout=soon"], "--energybench-against-timeout: 'soon' is not"),
    ],
)
def test_usage_errors(dearer, flags, said):
    dearer.git("branch", "work")
    (dearer.path / "work").mkdir()
    result = dearer.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: *{said}*"])


def test_a_repository_with_no_commit_is_told_to_commit(project):
    project.run().stderr.fnmatch_lines(["ERROR: *It has no commit yet. Commit the code*"])


def test_it_is_refused_with_measuring_off(dearer):
    dearer.pytester.runpytest("--energybench-against=main").stderr.fnmatch_lines(["*Add --energybench.*"])


def test_a_folder_is_a_base_and_is_left_as_it_was(dearer):
    dearer.git("clone", ".", old := dearer.path.parent / "the old one")
    before = files_in(old)
    dearer.run(
        "-pno:cacheprovider", "--strict-config", "-Werror::pytest.PytestConfigWarning", against="../the old one"
    ).assert_outcomes(failed=1)
    assert dearer.statuses() == {"test_it": "regressed"}
    assert files_in(old) == before


def test_both_sides_are_in_one_session_as_linux_shares_the_cores_out_by_session(project):
    project.work(1)
    project.tests(f"def test_it(energybench): assert os.getsid(0) == {os.getsid(0)}; energybench(work.burn)")
    project.commit()
    project.run().assert_outcomes(passed=1)
    assert project.statuses() == {"test_it": "unchanged"}


@pytest.mark.thorough
def test_another_interpreter_on_the_same_tree(project, monkeypatch):
    for name, cost in (("old", 1), ("new", 2)):
        shutil.move(project.work(cost), project.environment(name))
    project.tests()
    flags = project.arguments("--energybench-against-python=old", against=None)
    project.pytester.run(project.path / "new/bin/python", "-m", "pytest", *flags).assert_outcomes(failed=1)
    assert project.statuses() == {"test_it": "regressed"}

    venv.create(project.path / "bare", symlinks=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    result = project.run("--energybench-against-python=bare", against=None)
    result.stderr.fnmatch_lines(["*bare/bin/python lacks pytest-energybench*-m pip install*"])


FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {origin!r}) if name == "work" else None

sys.meta_path.append(Finder())
"""


@pytest.mark.parametrize("host", ["any", "container"], indirect=True)
@pytest.mark.parametrize("route", ["PYTHONPATH", "pth", "finder", "copy", "stale copy"])
@pytest.mark.thorough
def test_however_the_package_is_installed_the_base_runs_its_own(project, monkeypatch, route, host):
    project.write(".gitignore", "env\n_version.py")
    project.write("src/work/__init__.py", "from . import _version\nfrom work.inner import *")
    project.write("src/work/_version.py", "")
    project.work(1, "src/work/inner.py")
    project.tests(
        """
        def test_it(energybench):
            child = subprocess.check_output([sys.executable, "-c", "import work; print(work.COST)"])
            assert int(child) == work.COST
            energybench(work.burn)
    """,
        imports="subprocess, sys, work",
    )
    project.commit()
    project.work(2, "src/work/inner.py")
    site, source = project.environment("env"), project.path / "src"
    if route == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(source))
    elif route == "pth":
        (site / "work.pth").write_text(str(source))
    elif route == "finder":
        (site / "work_finder.py").write_text(FINDER.format(origin=str(source / "work/__init__.py")))
        (site / "work.pth").write_text("import work_finder")
    else:
        shutil.copytree(source / "work", site / "work")
        (info := site / "work-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: work\nVersion: 1")
        (info / "RECORD").write_text("work/__init__.py,,")
        if route == "stale copy":
            (info / "direct_url.json").write_text(json.dumps({"url": project.path.as_uri(), "dir_info": {}}))
            project.work(3, "src/work/inner.py")
    project.run(python=project.path / "env/bin/python")
    assert project.statuses() == {"test_it": "regressed"}


@pytest.mark.parametrize(
    ("loading", "named"),
    [
        ("try: import _fast\nexcept ImportError: pass", "_fast (*"),
        ("import generated", "generated (*"),
        ("for one in pathlib.Path(__file__).parent.glob('_fast*.so'): ctypes.CDLL(one)", "_fast (*"),
        ("os.path.exists('generated.py') and subprocess.call([sys.executable, 'generated.py'])", "generated (*"),
    ],
    ids=["extension with a fallback", "generated module", "library that may be missing", "in a child process"],
)
@needs_cc
@pytest.mark.thorough
def test_what_only_the_change_has_built_fails_by_name(project, loading, named):
    project.write(".gitignore", "*.so\ngenerated.py")
    project.write("_fast/__init__.pyi", "")  # which Python takes for a package if there is no extension
    project.work(1)
    source = f"{loading}\ndef test_it(energybench): energybench(work.burn)"
    project.tests(source, imports="ctypes, pathlib, subprocess, sys, work")
    project.commit()
    project.write("generated.py", "")
    library = f"_fast{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=b"int fast;", check=True)
    result = project.run(new_process=True)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([f"*the base cannot run its own code: it needs {named}--energybench-against-build*"])


@pytest.mark.parametrize(
    "source",
    [
        "def test_it(energybench): energybench(work.burn, float(open('data/cat.png').read()))",
        "S = float(open('data/cat.png').read())\ndef test_it(energybench): energybench(work.burn, S)",
        "def test_it(energybench): energybench(work.burn, sum(float(open(p).read()) for p in IMAGES) or 0.02)",
        "@pytest.mark.parametrize('p', IMAGES)\ndef test_it(energybench, p): open(p); energybench(work.burn)",
    ],
    ids=["read", "read at import", "with a fallback", "as parameters"],
)
@pytest.mark.thorough
def test_ignored_data_fails_by_name_until_the_line_that_is_printed_is_added(project, source):
    project.work(1)
    project.write(".gitignore", "data/\nunread.json")
    project.tests(f"IMAGES = glob.glob('data/*')\n{source}", imports="glob, work")
    project.write("test_other.py", "def test_other(energybench): energybench(sum, range(1000))")
    project.commit()
    project.work(3)
    project.write("data/cat.png", "0.002")
    project.write("unread.json", "{}")
    result = project.run()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    (line,) = set(re.findall("the base lacks data/cat.png, .*?`(.*?)`", result.stdout.str()))
    project.write("pytest.ini", f"[pytest]\n{line}")
    project.run("-k", "not other")
    assert list(project.statuses().values()) == ["regressed"]


def test_what_a_config_names_is_shared_unasked(project):
    project.work(1)
    project.write(".gitignore", "private/")
    project.write("chat.energy.yaml", "dataset: private/prompts.jsonl\nn: 1\nmax_new_tokens: 2\nsplit_phases: false")
    project.write(
        "conftest.py",
        """
        import work
        from pytest_energybench import engine

        @engine
        def mine(config):
            return lambda prompts: [work.burn() or one.max_new_tokens for one in prompts]
    """,
    )
    project.commit()
    project.write("private/prompts.jsonl", '{"prompt": "hello"}')
    project.run().assert_outcomes(passed=1)
    assert list(project.statuses().values()) == ["unchanged"]


@pytest.mark.thorough
def test_a_server_reads_the_data_that_its_command_names_and_writes_its_logs(project):
    outside = project.write("../starts", "")
    project.write("scripted.py", (Path(__file__).parents[1] / "models/scripted_server.py").read_text())
    project.write(
        "server.py",
        """
        import sys
        port, _, weights, _, *logs = sys.argv[1:]
        del sys.argv[1:]
        import scripted

        assert open(weights).read() == "weights"
        for log in logs:
            print("started", file=open(log, "a"), flush=True)
        scripted.ThreadingHTTPServer(("127.0.0.1", int(port)), scripted.Handler).serve_forever()
    """,
    )
    command = ["{python}", "server.py", "{port}", "--weights", "w.gguf", "--log-file", "server.log", str(outside)]
    config = {"model": "plain", "server": {"command": command}, "quality": False}
    config["dataset"] = {"synthetic": {"n": 1, "input_len": 4, "output_len": 8}}
    project.write("chat.energy.json", json.dumps(config))
    project.write(".gitignore", "*.gguf\n*.log")
    project.commit()
    project.write("w.gguf", "weights")
    log = project.write("server.log", "")
    project.run("--energybench-accept=*", new_process=True)
    (verdict,) = project.verdicts().values()
    assert verdict["changes"]
    assert 0 < len(log.read_text().split()) < len(outside.read_text().split())


BUILD = "git describe --tags && echo built >> $BUILDS && python -c 'import work; print(work.COST)' > cost.bin"


@pytest.fixture
def compiled(project, monkeypatch, tmp_path_factory):
    """A project whose test costs what its build says. Gives the file in which the base's builds are counted."""
    monkeypatch.setenv("BUILDS", str(builds := tmp_path_factory.mktemp("counted") / "builds"))
    project.work(1)
    project.write(".gitignore", "*.bin")
    project.tests("""
        def test_it(energybench):
            assert work.COST == 3 or not os.path.exists("left-over")
            energybench(work.burn, 0.002 * int(open("cost.bin").read()) / work.COST)
    """)
    project.commit()
    project.git("tag", "v1")
    project.work(3)
    project.write("cost.bin", "3")
    return builds


@needs_cc
@pytest.mark.thorough
def test_a_change_that_was_not_built_is_warned_of(project):
    build = "cc -shared -fPIC fast.c -o _fast.so"
    project.write(".gitignore", "*.so")
    project.write("fast.c", "int fast;")
    project.work(1)
    loading = "ctypes.CDLL(pathlib.Path(__file__).with_name('_fast.so'))"
    project.tests(f"{loading}\ndef test_it(energybench): energybench(work.burn)", imports="ctypes, pathlib, work")
    project.commit()
    subprocess.run(build.split(), check=True)
    os.utime("_fast.so", (0, 0))
    project.write("fast.c", "int faster;")
    flag = f"--energybench-against-build={build}"
    assert "_fast.so was built before fast.c was changed" in project.run(flag, new_process=True).stdout.str()
    subprocess.run(build.split(), check=True)
    assert "was built before" not in project.run(flag, new_process=True).stdout.str()


@pytest.mark.thorough
def test_the_base_is_built_once_for_each_commit_and_command(project, compiled):
    def run(command=BUILD):
        result = project.run(f"--energybench-against-build={command}", "--energybench-accept=*")
        assert project.verdicts()["test_it"]["changes"]["energy"]["share"] == pytest.approx(2, abs=0.2)
        return result

    assert "energybench: building the base, main" in run().stderr.str()
    (built,) = project.scratch.glob("cache/**/cost.bin")
    built.with_name("left-over").touch()  # as a test of the last run might
    assert "building" not in run().stderr.str()
    built.write_text("300")
    run()
    run(f"true; {BUILD}")
    assert compiled.read_text().split() == ["built"] * 3
    assert (project.path / "cost.bin").read_text() == "3"


def test_a_folder_is_built_on_every_run_and_a_slow_build_shows_its_progress(project, compiled):
    project.git("clone", ".", "../clone")
    flags = (f"--energybench-against-build={BUILD} && echo linking && sleep 2.5", "--energybench-accept=*")
    for _ in range(2):
        project.run(*flags, against="../clone").stderr.fnmatch_lines(["energybench: building the base, ? s: linking"])
    assert compiled.read_text().split() == ["built"] * 2


def test_a_build_that_fails_shows_its_error_and_is_tried_again(project, compiled):
    for _ in range(2):
        result = project.run("--energybench-against-build=echo tried >> $BUILDS; echo no such header >&2; exit 3")
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines(["ERROR: --energybench-against-build=*status 3*build.log.", "  no such header"])
    assert compiled.read_text().split() == ["tried"] * 2


def test_only_the_bases_that_were_last_used_are_kept(project):
    with contextlib.ExitStack() as running:
        in_use = KeptBase("in use", running).path
        assert KeptBase("in use", running).path != in_use
        for number in range(KEPT_BASES + 2):
            with contextlib.ExitStack() as run:
                last = KeptBase(number, run).path
        assert {in_use, last} < (kept := set(filter(Path.is_dir, last.parent.iterdir())))
        assert len(kept) == KEPT_BASES + 2


def test_the_headline_says_when_both_sides_are_the_same_code(project):
    project.work(1)
    project.tests()
    project.commit()
    project.run("-q", "--energybench-report=../energy.md").stdout.fnmatch_lines(["*main (*), which is the same code:*"])
    assert "which is the same code" in (project.path.parent / "energy.md").read_text()
