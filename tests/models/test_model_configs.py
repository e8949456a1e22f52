"""Which files are configs, what their items are called, and what a bad one is told."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.errors import InputError
from pytest_energybench.models.formats.model_config import ModelConfig, ModelConfigFile
from pytest_energybench.models.formats.sweep import read_config

SAME_CONFIG = {
    "chat.yaml": "model: org/m\ndataset: synthetic\nsweep:\n  batch_size: [1, 8]\n  input_len: [16]\n",
    "chat.YML": "\ufeffmodel: m\r\ndataset: Synthetic\r\nsweep: {batch_size: ['1', 8.0], synthetic.input_len: 16}",
    "chat.toml": 'model = "org/m"\n[sweep]\nbatch_size = [1, 8]\ndataset.synthetic.input_len = [16]\n',
    "chat.json": '{\r"model": "org/m",\r"sweep": {"dataset.synthetic.input_len": [16], "batch_size": [1, 8]}}',
}


def names(ids):
    return [node_id.partition("::")[2] for node_id in ids]


@pytest.mark.parametrize("name", SAME_CONFIG)
def test_each_format_gives_the_same_items(project, name):
    project.write(f"datasets/{name}", SAME_CONFIG[name])
    assert names(project.ids()) == [
        "transformers[chat-batch_size_1-input_len_16-1a7923]",
        "transformers[chat-batch_size_8-input_len_16-1e5ded]",
    ]


def test_ids_outlast_other_edits_and_work_with_k(project):
    before = project.ids(model="m", sweep={"batch_size": [1, 16], "precision": ["fp32", "bf16"]})
    after = project.ids(model="other", n=3, sweep={"precision": ["BFloat16", "fp16", "fp32"], "batch_size": [16, 4, 1]})
    assert len(before) == 4
    assert set(before) < set(after)
    assert project.ids("-k", "batch_size_1- and bf16") == [before[2]]
    assert project.ids(before[1]) == [before[1]]


def test_values_that_read_alike_get_different_ids(project):
    ids = project.ids(model="m", sweep={"model": ["a/gpt 2", "b/gpt+2"], "options": [{"x": 1}, {"x": 2}]})
    assert len(set(ids)) == 4
    assert all("model_gpt_2-options_" in node_id and not node_id.endswith(("_0]", "_1]")) for node_id in ids)


def test_a_swept_secret_stays_out_of_the_ids(project):
    assert "hf_secret" not in str(project.ids(model="m", sweep={"options.token": ["hf_secret1", "hf_secret2"]}))


def test_unrelated_files_are_passed_over(project, tiny):
    project.write("results.json", '{"model": "m", "dataset": "d", "accuracy": 0.9}')
    project.write("generation_config.json", '{"max_new_tokens": 20, "do_sample": true}')
    project.write("train.json", '{"model": "gpt2", "dataset": "wikitext", "batch_size": 32, "lr": 0.1}')
    project.write("list.json", '[{"model": "m"}]')
    project.write("broken.json", '{"name": "x", "scripts": {')
    project.write("datasets/card.yaml", "name: corpus\nlicense: mit\n")
    project.write("elsewhere/chat.yaml", "model: m\n")
    project.prompts({"prompt": "a", "model": "m"})
    assert project.ids() == project.ids(tiny["causal"]) == []


def test_a_config_is_collected_when_named_matched_or_json(project):
    for name in ("a/named.yaml", "a/b.energy.toml", "a/any.json"):
        project.write(name, 'model = "m"' if name.endswith("toml") else '{"model": "m"}')
    assert names(project.ids()) == ["transformers[any]", "transformers[b]"]
    assert names(project.ids("a/named.yaml")) == ["transformers[named]"]


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("model: m\nbatchsize: 2", ["line 2", "Did you mean 'batch_size'?"]),
        ("modle: m", ["Did you mean 'model'?"]),
        ("model: m\ndataset: {synthetic: {input_length: 4}}", ["Did you mean 'input_len'?"]),
        ("model: m\ndataset: {synthetc: {}}", ["Did you mean 'synthetic'?"]),
        ("model: m\nsweep:\n  bach_size: [1]", ["line 3", "Did you mean 'batch_size'?"]),
        ("model: m\nbackend: transformer", ["line 2", "Did you mean 'transformers'?"]),
        ("backend: transformers\nn: 1", ["needs a model"]),
        ("model: m\nn: 0", ["line 2, n", "greater than or equal to 1"]),
        ("model: m\nn: al", ["whole number or 'all'"]),
        ("model: m\nn: true", ["whole number"]),
        ("model: m\nn: 1\nn: 2", ["line 3", "duplicate key 'n'"]),
        ("model: m\n\tn: 1", ["tab"]),
        ("model: m\nprecision: int4", ["Choose from: auto, fp32, fp16, bf16"]),
        ("model: m\nsweep:\n  batch_size:\n  - 1\n  - 0", ["line 5, sweep.batch_size[1]"]),
        ("model: m\nsweep: {batch_size: []}", ["no values"]),
        ("model: m\nsweep: {batch_size: [1, '1']}", ["1 is listed twice"]),
        ("model: m\nsweep: {concurrency: [1, 2]}", ["would measure the same thing", "sweep batch_size"]),
        ("model: m\ndataset: {synthetic: {n: 2}}\nsweep: {n: [1, 2]}", ["dataset.synthetic.n overrides it"]),
        ("model: m\ndataset: a.jsonl\nsweep: {input_len: [1]}", ["dataset is 'a.jsonl'"]),
        ("model: m\ndataset: synthetic\nn: 1000000000", ["the limit is 100,000,000"]),
        ("model: m\nbudget: {energy: cheap}", ["line 2, budget", "cheap"]),
    ],
)
def test_a_bad_config_is_told_the_place_and_the_way_out(project, text, phrases):
    project.write("datasets/chat.yaml", text)
    project.check("--collect-only").assert_refused("chat.yaml", *phrases)


def test_a_json_file_that_is_taken_for_a_config_says_how_to_leave_it_out(project):
    project.write("train.json", '{"model": "m", "dataset": "d", "max_new_tokens": 4, "lr": 0.1}')
    project.check().assert_refused("unknown key 'lr'", "--ignore")


def test_a_json_config_among_the_datasets_may_not_hide_an_unknown_key(project):
    project.write("datasets/chat.json", '{"model": "m", "precision": "bf16", "batch_size": 2, "top_p": 0.1}')
    project.check().assert_refused("unknown key 'top_p'")


def test_a_config_with_nothing_to_run_says_why_without_being_asked(pytester):
    pytester.makefile(".energy.yaml", chat="n: 2")
    pytester.runpytest("--energybench").stdout.fnmatch_lines(["energybench: 1 skipped: *names no `model`*"])


def test_a_config_that_is_named_without_the_flag_gets_a_hint(pytester):
    pytester.makefile(".yaml", chat="n: 2")
    pytester.runpytest("chat.yaml").stdout.fnmatch_lines(["*collected only with --energybench"])
    pytester.runpytest().stdout.no_fnmatch_line("*--energybench*")


def test_a_broken_json_config_is_not_passed_over(project):
    project.write("chat.json", '{"model": "m", "dataset": {"synthetic": {"input_len": 4}},}')
    project.check().assert_refused("trailing comma")


def test_a_sweep_of_a_trillion_points_is_refused_before_it_is_built(project):
    sweep = {key: list(range(1, 1001)) for key in ("n", "batch_size", "max_new_tokens", "random_seed")}
    project.check(model="m", sweep=sweep).assert_refused("the limit is 10,000")


def test_the_json_schema_states_keys_and_bounds():
    schema = ModelConfigFile.model_json_schema()
    assert schema["additionalProperties"] is False
    assert schema["properties"]["batch_size"]["minimum"] == 1
    assert all("description" in field for field in schema["properties"].values())


KEYS = st.sampled_from([*ModelConfig.model_fields, "synthetic", "input_len", "dataset.synthetic.n", "options.a.b"])
SCALARS = st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.sampled_from(["all", "synthetic", "", "4"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=4
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(fixed=st.dictionaries(KEYS, VALUES, max_size=1), sweep=st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_config_gives_distinct_points_or_our_own_error(tmp_path_factory, fixed, sweep):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps({**fixed, "sweep": sweep}))
    try:
        _, points = read_config(path)
    except InputError:
        return
    assert len({(point.config.chosen_backend, point.label) for point in points}) == len(points) > 0
    json.dumps([point.axes for point in points], allow_nan=False)


def test_a_training_config_is_not_ours_and_a_config_with_another_tools_keys_is(project):
    project.write("train.json", '{"model": "resnet50", "dataset": "cifar10", "batch_size": 32}')
    assert project.ids() == []
    others = {f"note_{at}": at for at in range(8)}
    project.check(model="m", n=1, max_new_tokens=2, **others).assert_refused("unknown key 'note_0'")
