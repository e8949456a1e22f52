import re
from pathlib import Path

import pytest

from pytest_energybench.errors import option
from pytest_energybench.options import TABLE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_fixtures_page_runs_measured_and_unmeasured(pytester):
    pytester.makepyfile(*blocks("docs/fixtures.md", "python"))
    pytester.runpytest("--energybench", "--energybench-max-time=0.05").assert_outcomes(passed=5)
    pytester.runpytest().assert_outcomes(passed=3, skipped=2)


def test_the_fixtures_pages_script_runs(pytester):
    result = pytester.runpython(pytester.makepyfile(blocks("docs/fixtures.md", "python")[-1]))
    assert result.ret == 0
    result.stdout.fnmatch_lines(["energy_per_item *J  (95%: *"])


def test_the_python_kernels_page_runs(pytester):
    swiglu, scale, *_ = blocks("docs/python-kernels.md", "python")
    pytester.makepyfile(test_swiglu=swiglu, test_scale=scale)
    brief = (
        "--energybench",
        "--energybench-max-time=0.05",
        "--energybench-cache=warm",
        "--energybench-sweep=rows=8,64",
    )
    result = pytester.runpytest(*brief)
    result.assert_outcomes(passed=10)
    result.stdout.fnmatch_lines(["*cheapest*J/byte*", "swiglu (backward) *cheapest*"])


def test_the_recipe_for_a_folder_of_problems_runs(pytester):
    (pytester.path / "KernelBench/level1").mkdir(parents=True)
    (pytester.path / "KernelBench/level1/1_linear.py").write_text(
        "from torch import nn, rand\nModel, get_init_inputs, get_inputs = nn.Linear, lambda: [8, 8], lambda: [rand(8)]"
    )
    pytester.makepyfile(test_level1=blocks("docs/python-kernels.md", "python")[-1])
    result = pytester.runpytest("--energybench", "--energybench-max-time=0.05", "--energybench-cache=warm")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["test_level1?1_linear? *J *J/flop*"])


def test_the_gate_pages_commands_catch_a_regression(pytester, monkeypatch):
    save, gate = (line.partition("#")[0].split()[1:] for line in blocks("docs/gates.md", "sh")[0].splitlines())
    pytester.makepyfile("import os\ndef test_it(energybench): energybench(sum, range(int(os.environ['N'])))")
    brief = "--energybench-max-time=1"
    monkeypatch.setenv("N", "10000")
    pytester.runpytest(*save, brief).assert_outcomes(passed=1)
    monkeypatch.setenv("N", "100000")
    pytester.runpytest(*gate, brief).assert_outcomes(failed=1)


def test_the_readmes_example_runs(pytester):
    pytester.makepyfile(*blocks("README.md", "python"))
    pytester.runpytest("--energybench", "--energybench-max-time=0.05").assert_outcomes(passed=1)


def test_every_option_is_on_the_options_page():
    listed = set(re.findall(r"^\| `(--energybench-[a-z0-9-]+)", (ROOT / "docs/options.md").read_text(), re.M))
    assert listed == set(map(option, TABLE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_paired_pages_example_runs_as_a_test_and_as_a_script(pytester):
    example = pytester.makepyfile(*blocks("docs/paired.md", "python"))
    pytester.runpytest("--energybench", "--energybench-max-time=1").assert_outcomes(passed=1)
    pytester.runpython(example).stdout.fnmatch_lines(["builtin *J*energy -*improved"])
