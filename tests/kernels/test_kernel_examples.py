"""The examples in datasets/kernels and in the manual."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import torch

from pytest_energybench.kernels.checking.compare import PRECISIONS
from pytest_energybench.kernels.formats.workloads import read_dataset
from pytest_energybench.kernels.inputs import load

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "datasets/kernels"
MANUAL = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("kernels.md", "kernel-files.md"))
FILES = dict(re.findall(r"^`([\w./]+)`:\n```\w+\n(.*?)```", MANUAL, re.MULTILINE | re.DOTALL))


def test_the_examples_pass(repo):
    shutil.copytree(EXAMPLES, "datasets")
    shutil.copy(ROOT / "conftest.py", ".")
    repo.check().assert_passed(15)


def test_the_script_regenerates_the_examples_tensors(tmp_path):
    runpy.run_path(str(EXAMPLES / "regenerate.py"))["main"](tmp_path / "tensors")
    descriptors = [one for listed in read_dataset(EXAMPLES / "rmsnorm.json") for one in listed.entry.inputs.values()]
    files = {one.path: one for one in descriptors if one.path}
    assert len(files) == len(list((EXAMPLES / "tensors").iterdir()))
    for path, descriptor in files.items():
        assert torch.equal(*(load(folder / path, descriptor, "", None) for folder in (tmp_path, EXAMPLES)))


def test_the_manuals_commands_do_what_it_says(repo):
    for name in ("scale.json", "decode.json", "conftest.py"):
        repo.write(name, FILES[name])
    commands = re.findall(r"^pytest (.*?) +# .*: (\d+) tests?$", MANUAL, re.MULTILINE)
    assert len(commands) == MANUAL.count("\npytest ") > 0
    for arguments, count in commands:
        repo.pytester.runpytest(*shlex.split(arguments), "--energybench-max-time=0.05").assert_outcomes(
            passed=int(count)
        )


def test_the_manuals_other_files_work(repo):
    for name, content in FILES.items():
        repo.write(name, content)
    repo.check("-k", "from_a_file or keeps_the_shape").assert_passed(3)
    repo.write("compiled/decode.json", FILES["decode.json"])
    assert any(name.startswith("compiled[") for name in repo.collect("compiled").ids)
    runpy.run_path("record.py")
    assert [listed.entry.axes for listed in read_dataset(repo.path / "recorded/rmsnorm.json")] == [
        {"input_dim0": tokens} for tokens in (1, 16, 128)
    ]


def test_the_manual_has_the_tolerances_that_are_used():
    rows = re.findall(r"^\| (b?float\w+) \| (\S+) \| (\S+) \| (\S+) \|$", MANUAL, re.MULTILINE)
    assert {name: tuple(map(float, row)) for name, *row in rows} == {
        name: (one.relative, one.of_row, one.overall) for name, one in PRECISIONS.items()
    }
