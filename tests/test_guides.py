"""The guides' files and commands, in a repository of their own."""

import shlex
import subprocess
import sys

import pytest
import served_truth
import yaml
from test_manual import blocks

BRIEF = "--energybench-max-time=0.5"


def follow(pytester, page, files, change):
    """Measures, commits to main, makes the change, and gates it. Returns the two results."""
    _, measure, gate = (shlex.split(block)[1:] for block in blocks(f"docs/guide-{page}.md", "sh"))
    for name, text in files.items():
        (pytester.path / name).write_text(text)
    for arguments in ("init -qb main", "add .", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *arguments.split()], check=True)
    pytester.syspathinsert()
    measured = pytester.runpytest(*measure, BRIEF)
    for name, text in files.items():
        (pytester.path / name).write_text(text.replace(*change))
    return measured, pytester.runpytest_subprocess(*gate, BRIEF)


@pytest.mark.thorough
def test_the_guide_to_kernels(pytester):
    files = dict(zip(("ops.py", "test_ops.py"), blocks("docs/guide-kernels.md", "python"), strict=True))
    dearer = ("torch.nn.functional.silu(gate).mul_(up)", "[torch.nn.functional.silu(gate) * up for _ in range(9)][0]")
    measured, gated = follow(pytester, "kernels", files, dearer)
    measured.assert_outcomes(passed=2)
    gated.assert_outcomes(failed=2)
    gated.stdout.fnmatch_lines(["Commits: from main (*) to * with uncommitted changes.", "  Where: in *"])


@pytest.mark.thorough
def test_the_guide_to_benchmarks(pytester):
    files = {"test_words.py": blocks("docs/guide-benchmarks.md", "python")[0]}
    measured, gated = follow(pytester, "benchmarks", files, ("sorted, words", "sorted, words * 4"))
    measured.stdout.fnmatch_lines(["*benchmark: 1 tests*", "test_sort *J *"])
    gated.assert_outcomes(failed=1)


@pytest.mark.thorough
def test_the_guide_to_serving_with_a_stand_in_for_vllm(pytester):
    """tests/servers follows it word for word on vLLM itself."""
    config = yaml.safe_load(blocks("docs/guide-serving.md", "yaml")[0])
    flags = ["--wrong-share=0", "--port={port}", "--slots={options.max_num_seqs}", "--step-ms=20", "--busy-ms=2"]
    config |= {"server": {"command": [sys.executable, served_truth.SERVER, *flags]}, "slo": {"ttft_p90": "90 ms"}}
    config |= {"dataset": {"synthetic": {"input_len": 4, "output_len": 6}}, "sweep": {"options.max_num_seqs": [8]}}
    files = {"chat.energy.yaml": yaml.safe_dump(config)}
    measured, gated = follow(pytester, "serving", files, ("wrong-share=0", "wrong-share=1"))
    measured.stdout.fnmatch_lines(["test *max load*", "chat * requests *"])
    gated.assert_outcomes(failed=1)
    gated.stdout.fnmatch_lines(["*quality: the replies diverge*", "  Differs: server.command --wrong-share changed*"])
