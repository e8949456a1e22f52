"""Which code the base is, and that it really runs that code."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.paired.checkout import check_out
from pytest_energybench.paired.seal import landlock_version


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checked_out(project, wanted):
    return check_out(wanted, project.path, project.path, project.scratch)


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
    assert (checked_out(project, "main").folder / "cost").read_text() == "where they parted"
    shutil.rmtree(project.scratch / "base")
    assert (checked_out(project, tip).folder / "cost").read_text() == "later on main"
    assert files_in(project.path) == before


def test_a_submodule_is_at_the_bases_commit(project):
    library = project.path / "library"
    project.write("library/cost", "old")
    for command in (["init"], ["add", "."], ["commit", "-m", "Old"]):
        project.git(*command, cwd=library)
    project.commit()
    project.write("library/cost", "new")
    project.git("commit", "-am", "New", cwd=library)
    assert (checked_out(project, "main").folder / "library/cost").read_text() == "old"


@pytest.mark.parametrize("wanted", ["origin/main", "main"])
def test_the_command_for_a_shallow_clone_fetches_what_is_missing(project, wanted):
    parted = project.commit()
    project.git("checkout", "-b", "feature")
    project.commit()
    clone = project.path.parent / "clone"
    project.git("clone", "--depth=1", project.path.as_uri(), clone)
    with pytest.raises(EnergybenchError, match="git fetch") as caught:
        check_out(wanted, clone, clone, project.scratch)
    subprocess.run(str(caught.value).split("`")[1], shell=True, cwd=clone, check=True)
    assert parted[:7] in check_out(wanted, clone, clone, project.scratch).name


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--energybench-against=nowhere"], "=nowhere: it is no folder, and no revision*git fetch"),
        (["--energybench-against=--all"], "it is no folder, and no revision"),
        (["--energybench-against="], "it is empty, perhaps because a variable is not set"),
        (["--energybench-against=work"], "both a folder and a revision"),
        (["--benchmark-compare"], "each name a baseline"),
        (["--benchmark-disable"], "switches measuring off"),
        (["--energybench-against-python=nowhere/python"], "no such program"),
        (["--energybench-against-python=true"], "is no working Python"),
        (["--energybench-against-timeout=soon"], "--energybench-against-timeout=soon"),
    ],
)
def test_usage_errors(dearer, flags, said):
    dearer.git("branch", "work")
    (dearer.path / "work").mkdir()
    result = dearer.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: *{said}*"])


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


def environment(folder):
    """The site-packages of a new virtual environment, which also has all that this one has."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return site


def test_both_sides_are_in_one_session_as_linux_shares_the_cores_out_by_session(project):
    project.work(1)
    project.tests(f"def test_it(energybench): assert os.getsid(0) == {os.getsid(0)}; energybench(work.burn)")
    project.commit()
    project.run().assert_outcomes(passed=1)
    assert project.statuses() == {"test_it": "unchanged"}


@pytest.mark.thorough
def test_another_interpreter_on_the_same_tree(project, monkeypatch):
    for name, cost in (("old", 1), ("new", 2)):
        shutil.move(project.work(cost), environment(project.path / name))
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


@pytest.mark.parametrize("route", ["PYTHONPATH", "pth", "finder", "copy", "stale copy"])
@pytest.mark.thorough
def test_however_the_package_is_installed_the_base_runs_its_own(project, monkeypatch, route):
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
    site, source = environment(project.path / "env"), project.path / "src"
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
    project.pytester.run(project.path / "env/bin/python", "-m", "pytest", *project.arguments())
    assert project.statuses() == {"test_it": "regressed"}


@pytest.mark.parametrize(
    ("loading", "named"),
    [
        ("try: import _fast\nexcept ImportError: pass", "_fast (*"),
        ("import generated", "generated (*"),
        ("import ctypes; ctypes.CDLL(next(pathlib.Path(os.environ['TREE']).glob('_fast*')))", "_fast.*"),
    ],
    ids=["extension with a fallback", "generated module", "library by its path"],
)
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.thorough
def test_what_only_the_change_has_built_fails_by_name(project, monkeypatch, loading, named):
    monkeypatch.setenv("TREE", str(project.path))
    project.write(".gitignore", "*.so\ngenerated.py")
    project.work(1)
    project.tests(f"{loading}\ndef test_it(energybench): energybench(work.burn)", imports="pathlib, work")
    project.commit()
    project.write("generated.py", "")
    library = f"_fast{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=b"int fast;", check=True)
    result = project.run(new_process=True)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([f"the base cannot run its own code: it needs {named}"])


@pytest.mark.parametrize("most_copied_bytes", [2**20, 0], ids=["copied", "linked"])
def test_the_base_reads_the_users_data_and_cannot_change_it(project, monkeypatch, tmp_path_factory, most_copied_bytes):
    if not landlock_version():
        pytest.skip("this kernel has no Landlock")
    monkeypatch.setattr("pytest_energybench.paired.checkout.MOST_COPIED_BYTES", most_copied_bytes)
    project.work(1)
    project.write(".gitignore", "out/\ndata")
    project.tests("""
        import tempfile

        def test_it(energybench):
            assert open("out/weights.pt").read() == open("data/table.csv").read() == "precious"
            if work.COST == 1:
                tempfile.TemporaryFile().close()
                os.system("echo x > out/weights.pt; truncate -s0 data/table.csv; rm -r data/*; touch data/new")
            energybench(work.burn, 0.002 / work.COST)
    """)
    project.commit()
    project.work(2)
    weights, elsewhere = project.write("out/weights.pt", "precious"), tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "table.csv").write_text("precious")
    (project.path / "data").symlink_to(elsewhere)
    result = project.run()
    assert weights.read_text() == "precious"
    assert {path.name: path.read_text() for path in elsewhere.iterdir()} == {"table.csv": "precious"}
    result.assert_outcomes(passed=1)
