"""--energybench-affected: every test that a change can reach is measured, and no other."""

import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from kinds_of_change import KINDS, WITH_TORCH, files_of, write

QUICKLY = ("--energybench-meter=estimate", "--energybench-max-time=0.02")
TWO_TESTS = """
def test_it(energybench): energybench(work.burn)
def test_other(energybench): energybench(other.burn)
"""


def affected(project, *flags, **more):
    """The run, and the names of the tests that it left out."""
    junit = project.pytester.path / "junit.xml"
    result = project.run("--energybench-affected", "-v", f"--junitxml={junit}", *flags, new_process=True, **more)
    left_out = ElementTree.parse(junit).findall(".//skipped[@message='not affected by the change']/..")
    return result, {case.get("name") for case in left_out}


@pytest.fixture
def two(project):
    project.work(1)
    project.work(1, "other.py")
    project.tests(TWO_TESTS, imports="work, other")
    project.commit()
    return project


@pytest.mark.parametrize("kinds", [[*KINDS][::2], [*KINDS][1::2], [*WITH_TORCH]], ids=["some", "others", "torch"])
def test_each_kind_of_change_selects_its_tests_and_not_those_of_an_unchanged_twin(project, kinds):
    operators = {f"{kind}_{twin}": kind for kind in kinds for twin in ("changed", "same")}
    write(project.path, before := files_of(operators, changed=()))
    project.commit()
    write(project.path, files_of(operators, [name for name in operators if name.endswith("changed")]), before)
    result, left_out = affected(project, meter=QUICKLY)
    assert result.ret == 0
    assert [name for name in left_out if "changed" in name] == []
    assert [name for name in project.records() if "same" in name] == []
    assert len(left_out) == len(project.records()) >= len(kinds)


def test_the_gate_fails_the_affected_test_and_counts_the_other_apart(two):
    two.work(2)
    result, left_out = affected(two, "--energybench-strict", "-Werror")
    result.assert_outcomes(failed=1, skipped=1)
    assert (two.statuses(), left_out) == ({"test_it": "regressed"}, {"test_other"})
    result.stdout.fnmatch_lines(["*1 not affected*", "test_it.py::test_it is affected: *COST (work.py:4) changed*"])
    result.stdout.no_fnmatch_line("*unchanged*")


def test_comments_and_prose_affect_nothing_and_the_gate_passes(two):
    two.write("work.py", f'"""Burns."""\n# now with a comment\n{(two.path / "work.py").read_text()}')
    two.write("README.md", "Hello")
    reports = [f"--energybench-report=../energy.{form}" for form in ("md", "html", "csv")]
    result, left_out = affected(two, "-n2", "--energybench-budget=energy:1J", *reports)
    assert "2 not affected" in (two.path.parent / "energy.md").read_text()
    assert (result.ret, left_out) == (0, {"test_it", "test_other"})


def test_a_saved_run_does_not_make_the_tests_that_it_left_out_new(two):
    saving = ("--energybench", *QUICKLY, "--benchmark-autosave")
    two.pytester.runpytest(*saving)
    two.work(1.01)
    affected(two, "--benchmark-autosave")
    two.run("--benchmark-compare", against=None, meter=QUICKLY)
    assert two.verdicts()["test_other"]["changes"]


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("pytest.ini", "[pytest]\nxfail_strict = true", "pytest.ini changed*"),
        ("requirements.txt", "triton==3.6", "requirements.txt changed*"),
        ("csrc/norm.cu", "// faster", "csrc/norm.cu changed, and a compiler reads it*"),
        ("conftest.py", "import sys\nsys.setswitchinterval(1)", "*conftest.py*may have an effect on any test*"),
        ("conftest.py", "def pytest_configure(config): pass", "*conftest.py*"),
        ("conftest.py", "import einops_stand_in", "only this side imports einops_stand_in*"),
    ],
)
def test_what_cannot_be_followed_has_every_test_measured(two, monkeypatch, tmp_path, name, text, why):
    write(tmp_path, {"site-packages/einops_stand_in.py": "PATCHED = True"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    two.write(name, text)
    result, left_out = affected(two, meter=QUICKLY)
    assert (left_out, len(two.records())) == (set(), 2)
    result.stdout.fnmatch_lines([f"*test_other is affected: {why}"])


def test_another_interpreter_has_every_test_measured(two):
    two.environment("../old")
    _, left_out = affected(two, "--energybench-against-python=../old", meter=QUICKLY)
    assert (left_out, len(two.records())) == (set(), 2)


def test_a_test_that_cannot_be_followed_to_its_end_is_run_as_usual(project):
    project.work(1)
    project.tests("""
        import multiprocessing, subprocess

        def test_child(energybench): energybench(subprocess.run, ["true"])

        def test_spawned(energybench):
            (child := multiprocessing.get_context("spawn").Process(target=print)).start()
            child.join()
            energybench(work.burn)

        def test_reads_its_figure(energybench):
            energybench(work.burn)
            assert energybench.result.metrics["energy"].value > 0

        def test_fails(energybench): assert not energybench(sum, [1])
        def test_plain(energybench): energybench(work.burn)
        def test_stock(benchmark): benchmark(work.burn)
    """)
    project.commit()
    result, left_out = affected(project, "--energybench-all", meter=QUICKLY)
    assert left_out == {"test_plain", "test_stock"}
    result.assert_outcomes(passed=3, failed=1, skipped=2)


def test_a_result_that_an_earlier_test_cached_on_disk_is_followed(project, tmp_path):
    project.work(1)
    project.tests(f"""
        import pathlib
        CACHE = pathlib.Path({str(tmp_path)!r}, "cached")

        def test_writes(energybench):
            CACHE.write_text(str(work.COST))
            energybench(work.burn)

        def test_reads(energybench): energybench(sum, range(int(CACHE.read_text()) * 999))
    """)
    project.commit()
    project.work(2)
    assert affected(project, meter=QUICKLY)[1] == set()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_projects_own_library_may_be_built_from_any_file(project):
    project.write(".gitignore", "*.so")
    project.write("size.in", "int size(void) { return 2; }")
    project.tests(
        "def test_it(energybench): energybench(ctypes.CDLL(os.path.dirname(__file__) + '/size.so').size)", "ctypes"
    )
    project.commit()
    project.write("size.in", "int size(void) { return 3; }")
    subprocess.run(build := "cc -shared -xc size.in -o size.so", shell=True, check=True)
    result, _ = affected(project, f"--energybench-against-build={build}", meter=QUICKLY)
    result.stdout.fnmatch_lines(["*test_it is affected: it*size.*"])


def test_compiled_torch_code_is_measured_and_an_installed_copy_is_followed(project):
    project.write(".gitignore", "env")
    project.work(1, "src/pack/work.py")
    project.write("src/pack/other.py", "def burn(): return sum(range(9999))")
    project.tests(
        """
        from pack import other, work

        def test_it(energybench): energybench(work.burn)
        def test_other(energybench): energybench(other.burn)
        def test_compiled(energybench): energybench(torch.compile(lambda x: x + 1, backend="eager"), torch.ones(9))
        """,
        imports="torch",
    )
    project.commit()
    project.work(2, "src/pack/work.py")
    shutil.copytree(project.path / "src/pack", (site := project.environment("env")) / "pack")
    write(site, {"pack-1.dist-info/METADATA": "Name: pack\nVersion: 1"})
    result, left_out = affected(project, python=project.path / "env/bin/python", meter=QUICKLY)
    assert left_out == {"test_other"}
    result.stdout.fnmatch_lines(["*test_it is affected: *COST*", "*test_compiled is affected: it runs torch.compile*"])


def test_a_model_is_measured_when_its_prompts_change(project):
    engine = """
        from pytest_energybench import engine

        @engine("*")
        def echo():
            return lambda prompt: list(range(sum(range(9999)) and prompt.max_new_tokens))
    """
    project.write("conftest.py", engine)
    for name in ("same", "other"):
        project.write(f"{name}.energy.yaml", f"{{dataset: {name}.jsonl, n: 1, split_phases: false}}")
        project.write(f"{name}.jsonl", '{"prompt": "Name a river."}')
    project.commit()
    project.write("other.jsonl", '{"prompt": "Name two rivers."}')
    _, left_out = affected(project, meter=QUICKLY)
    assert left_out == {"echo[same]"}


def test_code_that_was_cached_in_another_folder_is_followed(two, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    two.tests(TWO_TESTS.replace("work.burn", "work.burn, 0.004"), imports="work, other")
    moved = two.path.rename(two.path.with_name("moved"))
    two.pytester.runpytest_subprocess(moved, "--collect-only")
    moved.rename(two.path)
    assert list(two.path.glob("__pycache__/test_it*"))
    assert affected(two, meter=QUICKLY)[1] == {"test_other"}


def test_it_needs_a_base(pytester):
    result = pytester.runpytest("--energybench", "--energybench-affected")
    result.stderr.fnmatch_lines(["*--energybench-affected has no change to follow. Add --energybench-against=REV."])
