"""`energybench bisect`, on real repositories."""

import signal
import subprocess
import sys

import pytest

ON_THE_CPU = ("--energybench-meter=estimate", "--energybench-max-time=0.3", "--energybench-compare-fail=energy:20%")
BISECT = (sys.executable, "-m", "pytest_energybench", "bisect")


def history(project, *costs):
    """A commit for each cost. None is one whose test cannot be imported."""
    project.tests()
    commits = []
    for cost in costs:
        project.work(cost) if cost else project.write("work.py", "raise ImportError('half done')")
        commits.append(project.commit())
    return commits


def bisect(project, span, *flags, python=sys.executable):
    result = project.pytester.run(*project.confined, python, *BISECT[1:], span, "--", *ON_THE_CPU, *flags)
    project.assert_nothing_is_left()
    return result


def test_it_names_the_commit_steps_over_a_broken_one_and_resumes(project):
    commits = history(project, 1, 1, None, 1, 2, 2)
    project.write("work.py", "an edit that is not committed")
    before = project.git("status", "--porcelain", "--ignored")
    writing = ("--junitxml=junit.xml", "--benchmark-autosave", "--energybench-report=energy.md", "--ff", "-n1")
    command = [*BISECT, f"{commits[0]}..HEAD", "--", *ON_THE_CPU, *writing]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        next(line for line in first.stdout if "energy +" in line)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130

    result = bisect(project, f"{commits[0]}..HEAD", *writing)
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        [
            "Resuming after 1 comparison*",
            f"* to {commits[2][:7]}: stepped over: test_it.py: ImportError: half done",
            f"First regressed commit: {commits[4]}",
            "  test_it.py::test_it: energy +* against its parent*",
            f"  Commits: from {commits[3][:7]} to {commits[4][:7]}.",
            "  Where: in time +*",
        ]
    )
    assert project.git("status", "--porcelain", "--ignored") == before
    assert not list(project.scratch.glob("cache/*/bisections/*"))


@pytest.mark.parametrize(
    ("costs", "answer"), [((1, 2, 1), "The two ends do not differ*"), ((1, 1.3, 1.7, 2.2), "*is spread over several*")]
)
def test_it_names_no_commit_where_none_is_to_blame(project, costs, answer):
    result = bisect(project, f"{history(project, *costs)[0]}..main")
    assert result.ret == 1
    result.stdout.fnmatch_lines([answer])
    result.stdout.no_fnmatch_line("First regressed*")


@pytest.mark.parametrize("host", ["any", "unprivileged", "container"], indirect=True)
def test_each_commit_runs_its_own_build_though_the_tree_is_installed(project, host):
    project.write(".gitignore", "src/work.py\nenv\ndata")
    project.write("data", "shared")
    project.tests("def test_it(energybench): open('data').close(); energybench(work.burn)")
    commits = []
    for cost in (1, 2, 2):
        project.work(cost, "src/work.in")
        commits.append(project.commit())
    project.work(9, "src/work.py")
    (project.environment("env") / "editable.pth").write_text(str(project.path / "src"))
    flags = ["--energybench-against-build=cp src/work.in src/work.py", "--energybench-against-share=data"]
    result = bisect(project, f"{commits[0]}..", *flags, python=project.path / "env/bin/python")
    result.stdout.fnmatch_lines([f"First regressed commit: {commits[1]}"])


@pytest.mark.parametrize(
    ("span", "flag", "error"),
    [
        ("main", "-q", "main is no range. Write GOOD..BAD*"),
        ("main..main~1", "-q", "*Write the older one first."),
        ("v9..main", "-q", "v9 is no revision*"),
        ("main~1..main", "--no-such-flag", "pytest cannot be run with these arguments.*"),
        ("main~1..main", "-knothing", "the two ends cannot be compared: *"),
    ],
)
def test_bad_input_is_named(project, span, flag, error):
    history(project, 1, 2)
    result = bisect(project, span, flag)
    assert result.ret == 2
    result.stderr.fnmatch_lines([f"energybench: error: {error}"])
