import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
from report_samples import history

from pytest_energybench.cli import main
from pytest_energybench.cli.schema import FORMATS, json_schema
from pytest_energybench.formats.text import read_document, read_json_lines

DATASETS = Path(__file__).parents[2] / "datasets"


def test_the_example_is_measured_and_gated_by_the_commands_that_init_prints(pytester, capsys):
    assert main(["init"]) == 0
    measure, gate = (shlex.split(line) for line in re.findall("^  pytest (.*)", capsys.readouterr().out, re.M))
    assert main(["schema", "-o", "energy/schemas"]) == 0  # which must not be taken for datasets
    result = pytester.runpytest(*measure, "--energybench-max-time=0.05", "-k", "not distilgpt2")
    result.assert_outcomes(passed=5, deselected=2)
    result.stdout.fnmatch_lines(["swiglu tokens8-*", "* reference *", "* fused *", "test_sorting *"])

    kernels = Path("energy/conftest.py")
    kernels.write_text(kernels.read_text().replace("silu(gate).mul_(up)", "[silu(gate) * up for _ in range(60)][0]"))
    result = pytester.runpytest(*gate, "--energybench-max-time=0.3", "-k", "fused and tokens8")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["REGRESSED *::fused*"])
    assert len(pytester.inline_genitems("--energybench")[0]) == 7, "the README's command finds the model too"


@pytest.mark.parametrize(
    ("before", "after"),
    [(None, ".benchmarks/\n"), ("*.pyc", "*.pyc\n.benchmarks/\n"), ("/.benchmarks\r\n", "/.benchmarks\r\n")],
)
def test_init_keeps_saved_runs_out_of_git(tmp_path, before, after):
    if before:
        (tmp_path / ".gitignore").write_bytes(before.encode())
    assert main(["init", str(tmp_path)]) == main(["init", str(tmp_path)]) == 0
    assert (tmp_path / ".gitignore").read_bytes() == after.encode()


def test_init_never_overwrites(tmp_path, capsys):
    (tmp_path / "energy").mkdir()
    (tmp_path / "energy/conftest.py").write_text("mine")
    (tmp_path / "energy/swiglu.json").symlink_to(tmp_path / "absent")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "energy/conftest.py").read_text() == "mine"
    assert not (tmp_path / "absent").exists()
    assert re.findall("^(Kept|Wrote) ", capsys.readouterr().out, re.M) == ["Kept", "Wrote", "Wrote", "Kept", "Wrote"]


@pytest.mark.parametrize("name", FORMATS)
def test_the_printed_schema_is_a_valid_one(name, capsys):
    assert main(["schema", name]) == 0
    jsonschema.Draft202012Validator.check_schema(json.loads(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("name", "glob"),
    [("config", "models/*.yaml"), ("dataset", "kernels/*.json"), ("definition", "kernels/definitions/*.json")],
)
def test_our_own_files_fit_their_schemas(name, glob):
    paths = list(DATASETS.glob(glob))
    assert paths
    for path in paths:
        jsonschema.validate(read_document(path), json_schema(name))


def test_a_trace_a_solution_and_a_record_fit_their_schemas():
    for _, line in read_json_lines(DATASETS / "kernels/gemm.jsonl"):
        jsonschema.validate(line, json_schema("trace"))
    spec, sources = {"language": "python", "entry_point": "run"}, [{"path": "main.py", "content": ""}]
    jsonschema.validate({"name": "a", "definition": "b", "spec": spec, "sources": sources}, json_schema("solution"))
    jsonschema.validate(history()[-1].records.popitem()[1].to_json(), json_schema("record"))


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("config", {"modle": "a"}),
        ("config", {"model": "a", "batch_size": 0}),
        ("trace", {"definition": "a", "workload": {"axes": {}, "inputs": {"x": {"path": "x.npy"}}}}),
    ],
)
def test_a_schema_flags_a_fault(name, document):
    assert not jsonschema.Draft202012Validator(json_schema(name)).is_valid(document)
