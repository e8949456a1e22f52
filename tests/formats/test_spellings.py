"""Ordinary files are found and read as they were meant."""

import json

import pytest

from pytest_energybench.errors import EnergybenchError, InputError
from pytest_energybench.kernels.formats.cases import id_safe
from pytest_energybench.kernels.formats.catalog import Catalog, file_kind
from pytest_energybench.kernels.formats.definition import read_definition
from pytest_energybench.kernels.formats.locations import Locator
from pytest_energybench.kernels.formats.solution import read_solution
from pytest_energybench.kernels.formats.workloads import tag
from pytest_energybench.models.formats.config_detection import is_model_config
from pytest_energybench.models.formats.sweep import identifier, read_config

LONG = "#" * 100_000
DEFINITION = {"name": "op", "axes": {"n": {"type": "var"}}, "inputs": {"x": {"shape": ["n"]}}, "outputs": {}}
SOLUTION = {"name": "mine", "definition": "op", "spec": {"language": "python", "entry_point": "run"}}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.json", {"sources": [{"path": "main.py", "content": LONG}], **SOLUTION}, "solution"),
        ("a.json", {"reference": LONG, **DEFINITION}, "definition"),
        ("a.json", {"description": LONG, "workload": "op", "entries": [{"axes": {}}]}, "dataset"),
        ("a.jsonl", {"definition": "op", "evaluation": {"log": LONG}, "workload": {"axes": {}}}, "lines"),
    ],
    ids=["solution", "definition", "dataset", "lines"],
)
def test_a_long_text_does_not_hide_a_kernel_file(saved, name, content, kind):
    assert file_kind(saved(name, content)).kind == kind


def test_a_name_after_a_long_text_is_found_in_any_letter_case(saved, tmp_path):
    path = saved("a.json", {"Axes": DEFINITION["axes"], "Outputs": {}, "Reference": LONG, "Name": "op"})
    assert Catalog(tmp_path).find_definition("op", tmp_path / "data.json") == path


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"model": "m", "options": {"a": 1, "b": 2, "c": 3},}', "trailing comma"),
        ("a.yaml", "model: m\noptions:\n  a: 1\n  b: 2\n  c: 3\n  c: 4", "duplicate key 'c'"),
        ("a.toml", 'model = "m"\n[options]\na = 1\nb = 2\nc = 3\nc = 4', "duplicate key"),
        ("a.energy.yaml", "", "holds no settings"),
        ("a.energy.toml", "llm = 'm'", "unknown key 'llm'"),
        ("a.yaml", "model: m\nModel: n", "duplicate key 'Model'"),
        ("a.yaml", "model: m\nBatch_Size: 0", "line 2, Batch_Size: "),
        ("a.yaml", "model: m\ntimeout: yes", "should be a number, not true"),
        ("a.yaml", "model: m\nname: 1.10", "Put it in quotes"),
        ("a.json", r'{"model": "m", "dataset": "data\test.jsonl"}', "In a path, write /"),
        ("a.toml", r'model = "models\new"', "In a path, write /"),
    ],
)
def test_a_faulty_config_is_collected_and_told_why(saved, name, content, message):
    path = saved(name, content)
    assert is_model_config(path, named=False, matched=path.suffix != ".json")
    with pytest.raises(InputError, match=message):
        read_config(path)


def test_a_config_reads_the_same_in_any_letter_case(saved):
    plain = "name: '2024'\nmodel: m\nn: 10\ndevice_map: auto\ndataset: {synthetic: {seed: 1}}\n"
    spelt = "Name: 2024\nMODEL: m\nN: 010\nDevice_Map: Auto\nDataset: {Synthetic: {Seed: 1}}\nChat:\n"
    name, points = read_config(saved("a.yaml", plain + "sweep: {input_len: [4], options.Key: [1]}"))
    assert read_config(saved("b.yaml", spelt + "Sweep: {Input_Len: [4], Options.Key: [1]}")) == (name, points)
    assert (name, points[0].config.n, points[0].config.options) == ("2024", 10, {"Key": 1})


def test_a_size_in_a_shape_may_be_written_as_any_whole_number(saved):
    axes = {"n": {"type": "expr", "expression": "1 << 4 >> 1"}}
    read = read_definition(saved("a.json", DEFINITION | {"axes": axes, "inputs": {"x": {"shape": [4, 4.0, "4", "n"]}}}))
    assert read.inputs["x"].shape_for(read.all_axes({})) == (4, 4, 4, 8)


@pytest.mark.parametrize("key", ["atol", "rtol", "matched_ratio", "max_error_cap"])
def test_true_is_no_tolerance(saved, key):
    with pytest.raises(InputError, match=f"tolerance.{key}: should be a number, not true"):
        read_definition(saved("a.json", DEFINITION | {"tolerance": {key: True}}))


def test_a_windows_path_that_became_an_escape_is_explained(saved, tmp_path):
    with pytest.raises(EnergybenchError, match="In a path, write /"):
        Locator(None).locate("tensors\bias.npy", [tmp_path])
    with pytest.raises(InputError, match="In a path, write /"):
        read_solution(saved("a.json", SOLUTION | {"sources": [{"path": "lib\tools.py", "content": ""}]}))


def test_the_parts_of_test_ids_never_change():
    """They key users' baselines, which is also why kernels and models each keep their own."""
    assert (id_safe("é a+b  c/"), identifier("é a+b  c/")) == ("é_a+b__c_", "a_b_c")
    assert tag("op", "u4") == "0af83f28"
