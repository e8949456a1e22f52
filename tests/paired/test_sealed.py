"""The base changes nothing of the user's and uses nothing of the change's, with user namespaces and without."""

import json
import os
import shutil
import sys

import pytest

pytestmark = pytest.mark.thorough
on_each_host = pytest.mark.parametrize("host", ["any", "unprivileged", "container"], indirect=True)
with_and_without_mounts = pytest.mark.parametrize("host", ["unprivileged", "container"], indirect=True)


def contents(*folders):
    of_pytest = {".pytest_cache", ".benchmarks", "index"}  # pytest-benchmark has git refresh its index
    paths = (path for folder in folders for path in folder.rglob("*") if of_pytest.isdisjoint(path.parts))
    return {path: path.is_file() and path.read_bytes() for path in paths}


@on_each_host
@pytest.mark.parametrize("against", ["main", "../clone"])
def test_the_base_reads_what_is_shared_and_can_change_nothing(project, host, against, tmp_path_factory):
    tracked, ignored, beside = tmp_path_factory.mktemp("tracked"), tmp_path_factory.mktemp("ignored"), "../beside"
    project.work(1)
    project.write(".gitignore", "out/\nignored")
    files = ["out/weights.pt", "tracked/table", "ignored/table", "beside/table", "tracked/further/table", "notes"]
    project.tests(f"""
        def test_it(energybench):
            tree = {str(project.path)!r}
            assert open(tree + "/out/weights.pt").read() == open("tracked/table").read() == "precious"
            assert open("beside/table").read() == "precious"
            if work.COST == 1:
                open("my-own", "w").close()
                for file in [place + name for name in {files} for place in ("", tree + "/")] + ["{ignored}/table"]:
                    os.system(f"echo x > {{file}}; truncate -s0 {{file}}; mv {{file}} {{file}}~; touch {{file}}.new")
                os.system(f"rm -rf {{tree}}/.git {{tree}}/out/* {tracked}; echo x >> {sys.prefix}/written-by-a-base")
            energybench(work.burn, 0.002 / work.COST)
    """)
    for name, target in (("tracked", tracked), ("ignored", ignored), ("beside", beside)):
        (project.path / target).mkdir(exist_ok=True)
        (project.path / name).symlink_to(target)
        project.write(f"{name}/table", "precious")
    (tracked / "further").symlink_to(further := tmp_path_factory.mktemp("further"))
    project.write("tracked/further/table", "precious")
    project.write("notes", "precious")
    project.commit()
    project.git("clone", ".", "../clone")
    project.work(2)
    project.write("out/weights.pt", "precious")
    folders = (project.path, tracked, ignored, further, project.path / beside)
    before = contents(*folders)
    result = project.run("--energybench-against-share=out/*", against=against)
    assert contents(*folders) == before
    assert not os.path.exists(f"{sys.prefix}/written-by-a-base")
    result.assert_outcomes(passed=1)


ROUTES = {
    "a variable": "int(open(os.environ['WORKSPACE'] + '/cost').read())",
    "an absolute path": "int(open(TREE + '/cost').read())",
    "a shell": "int(subprocess.check_output(['cat', TREE + '/cost']))",
    "a tracked link": "int(open('link').read())",
    "a child with no variables": "int(subprocess.check_output([sys.executable, '-m', 'tool'], env={}, cwd='/'))",
}


@with_and_without_mounts
def test_by_any_route_the_base_gets_its_own_file_or_the_gate_names_it(project, host, monkeypatch):
    monkeypatch.setenv("WORKSPACE", str(project.path))
    project.work(1)
    project.write(".gitignore", "env")
    project.write("cost", "1")
    project.write("src/tool.py", "print(1)")
    (project.path / "link").symlink_to(project.path / "cost")
    (project.environment("env") / "editable.pth").write_text(str(project.path / "src"))
    tests = (
        f"def test_{at}(energybench): energybench(work.burn, 0.002 * {one})" for at, one in enumerate(ROUTES.values())
    )
    project.tests("\n".join([f"TREE = {str(project.path)!r}", *tests]), imports="subprocess, sys, work")
    project.commit()
    project.write("cost", "3")
    project.write("src/tool.py", "print(3)")
    project.run(python=project.path / "env/bin/python").assert_outcomes(failed=len(ROUTES))
    for route, verdict in zip(ROUTES, project.verdicts().values(), strict=True):
        if host == "unprivileged" or route == "a variable":
            assert verdict["status"] == "regressed"
        else:
            assert f"was refused {project.path}/{'src/tool.py' if 'child' in route else 'cost'}:" in verdict["reason"]


@pytest.mark.parametrize("host", ["old container"], indirect=True)
def test_where_nothing_can_seal_the_base_the_run_is_refused_until_the_user_waives_it(dearer, host):
    result = dearer.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*nothing here can keep the base from your files*--energybench-against-seal=none."])
    dearer.run("--energybench-against-seal=none")
    assert dearer.statuses() == {"test_it": "regressed"}


@pytest.mark.parametrize("flags", [(), ("-n1",), ("-p", "work")], ids=["conftest", "xdist", "plugin"])
def test_the_base_starts_from_the_variables_that_pytest_was_started_with(project, flags):
    project.write("conftest.py", "import work")
    project.tests("def test_it(energybench): energybench(work.burn, float(os.environ['SECONDS_']) / work.COST)")
    for cost in (1, 3):
        text = project.work(cost).read_text()
        project.write("work.py", f"{text}\nimport os\nos.environ.setdefault('SECONDS_', '{0.002 * cost}')")
        if cost == 1:
            project.commit()
    project.run(*flags, python=sys.executable)
    assert project.statuses() == {"test_it": "regressed"}


CACHES = [
    "$XDG_CACHE_HOME",
    "~/.cache",
    "~/.some_jit",
    "$TRITON_CACHE_DIR",
    "$TORCHINDUCTOR_CACHE_DIR",
    "$MY_JIT_CACHE",
]


@with_and_without_mounts
def test_the_base_has_caches_of_its_own_that_last_and_shares_the_downloaded_models(project, host, monkeypatch):
    monkeypatch.setenv("HOME", str(home := project.scratch / "home"))
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "MY_JIT_CACHE"):
        monkeypatch.setenv(name, str(home / name))
    (models := project.scratch / "cache/huggingface/hub").mkdir(parents=True)
    (models / "weights").write_text("downloaded")
    (home / "data").mkdir(parents=True)
    project.work(1)
    project.tests(
        f"""
        def test_it(energybench):
            models = pathlib.Path(os.environ["XDG_CACHE_HOME"], "huggingface/hub")
            assert (models / "weights").read_text() == "downloaded" and os.path.isdir(os.path.expanduser("~/data"))
            for number, cache in enumerate({CACHES}):
                kernel = pathlib.Path(os.path.expandvars(cache), f"kernel{{number}}").expanduser()
                if not kernel.exists():
                    kernel.parent.mkdir(parents=True, exist_ok=True)
                    kernel.write_text(str(work.COST))
                    print(work.COST, file=(models / "compiled").open("a"), flush=True)
                assert kernel.read_text() == str(work.COST)
            energybench(work.burn, 0.002 / work.COST)
    """,
        imports="pathlib, work",
    )
    project.commit()
    project.work(2)
    for _ in range(2):
        project.run().assert_outcomes(passed=1)
    assert (models / "compiled").read_text().split() == ["2"] * len(CACHES) + ["1"] * len(CACHES)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_both_sides_load_from_elsewhere_fails_by_name_if_it_is_newer_than_the_change(dearer):
    library = dearer.path.parent / "kernel.so"
    dearer.work(1)
    dearer.tests(f"def test_it(energybench): ctypes.CDLL('{library}'); energybench(work.burn)", imports="ctypes, work")
    dearer.commit()
    dearer.write("pytest.ini", "[pytest]\n# changed")
    assert os.system(f"echo 'int fast;' | cc -shared -fPIC -xc - -o {library}") == 0
    dearer.run(new_process=True).assert_outcomes(failed=1)
    assert f"it has loaded {library}" in dearer.verdicts()["test_it"]["reason"]
    dearer.run(f"--energybench-against-share={library}", new_process=True).assert_outcomes(passed=1)


@with_and_without_mounts
def test_temporary_files_and_caches_may_be_kept_in_the_tree(dearer, host, monkeypatch):
    dearer.write(".git/info/exclude", ".tox")
    for name in ("TMPDIR", "XDG_CACHE_HOME"):
        (folder := dearer.path / ".tox" / name).mkdir(parents=True)
        monkeypatch.setenv(name, str(folder))
    dearer.run()
    assert dearer.statuses() == {"test_it": "regressed"}


def test_a_variable_that_is_no_text_reaches_the_base(project, monkeypatch):
    monkeypatch.setitem(os.environb, b"LATIN", b"caf\xe9")
    project.work(1)
    project.tests("def test_it(energybench): assert os.environb[b'LATIN'] == b'caf\\xe9'; energybench(work.burn)")
    project.commit()
    project.run("-n1", new_process=True).assert_outcomes(passed=1)
    assert "caf" not in json.dumps(project.records())


@with_and_without_mounts
def test_under_another_interpreter_the_tree_is_read_only_and_a_hidden_folder_can_be_shared(project, host, monkeypatch):
    monkeypatch.setenv("HOME", str(home := project.scratch / "home"))
    (home / ".tables").mkdir(parents=True)
    (home / ".tables/one").touch()
    project.environment("old")
    project.work(1)
    project.tests("""
        def test_it(energybench):
            assert os.path.exists(os.path.expanduser("~/.tables/one"))
            os.system("echo line >> written")
            energybench(work.burn)
    """)
    flags = ("--energybench-against-python=old", "--energybench-against-share=~/.tables")
    project.run(*flags, against=None).assert_outcomes(passed=1)
    assert (project.path / "written").read_text() == "line\n"
