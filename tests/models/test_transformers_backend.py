"""Small random models through the real transformers, against what a bare `generate` gives."""

import gc
import http.server
import shutil
import sys
import threading
import weakref

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizer import tiny_tokenizer

from pytest_energybench.models.engines.pretrained import generation_settings
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.lengths import synthetic_prompt
from pytest_energybench.models.prompt_sets import sha256_of

TEXTS = ["The river", "A much longer prompt than all of the other ones here", "Why?", "Write about the old mill."]
LENGTHS = [3, 9, 1, 6]
ROWS = [{"prompt": text, "max_new_tokens": length} for text, length in zip(TEXTS, LENGTHS, strict=True)]


def alone(folder, texts, lengths, hold=True):
    """Each prompt's tokens and greedy reply, with no batch and no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    is_causal = not transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    model = (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM).from_pretrained(
        folder
    )
    prompts, replies = [tokenizer(text, return_tensors="pt").input_ids for text in texts], []
    for ids, length in zip(prompts, lengths, strict=True):
        output = model.generate(ids, do_sample=False, max_new_tokens=length, min_new_tokens=length * hold)
        replies.append(output[0, ids.shape[1] if is_causal else 1 :].tolist())
    return sum(ids.shape[1] for ids in prompts), replies


@pytest.fixture
def generate_calls(monkeypatch):
    calls, generate = [], transformers.GenerationMixin.generate

    def logged(model, **arguments):
        output = generate(model, **arguments)
        calls.append({"model": weakref.ref(model), "dtype": str(model.dtype), "output": output, **arguments})
        return output

    monkeypatch.setattr(transformers.GenerationMixin, "generate", logged)
    return calls


@pytest.mark.parametrize(
    ("kind", "hold"), [("causal", True), ("encoder_decoder", True), ("terse", True), ("terse", False)]
)
def test_any_batch_size_gives_the_tokens_of_each_prompt_alone(project, tiny, kind, hold):
    input_tokens, replies = alone(tiny[kind], TEXTS, LENGTHS, hold)
    assert (list(map(len, replies)) == LENGTHS) == hold
    run = project.run(model=tiny[kind], **project.prompts(*ROWS), ignore_eos=hold, sweep={"batch_size": [1, 3]})
    run.result.assert_outcomes(passed=2)
    for record in run.records.values():
        assert record["counts"] == {
            "prompts": 4,
            "input_tokens": input_tokens,
            "output_tokens": sum(map(len, replies)),
            "truncated_prompts": 0,
        }
        assert record["details"]["replies_sha256"] == sha256_of(replies)


def test_a_batch_ends_when_each_row_has_stopped_or_reached_its_own_length(project, tiny, generate_calls):
    rows = [{"prompt": text, "max_new_tokens": 40} for text in TEXTS]
    project.check(model=tiny["terse"], **project.prompts(*rows), ignore_eos=False)
    natural = [call["output"].shape[1] - call["input_ids"].shape[1] for call in generate_calls]
    rows[natural.index(max(natural))]["max_new_tokens"] = 1
    project.check(model=tiny["terse"], **project.prompts(*rows), ignore_eos=False, batch_size=4, context_length=64)
    steps = [call["output"].shape[1] - call["input_ids"].shape[1] for call in generate_calls[4:]]
    assert max(steps) == sorted(natural)[-2] < max(natural)


def test_the_figures_agree_with_each_other(project, tiny):
    dataset = {"synthetic": {"n": 2, "input_len": 8, "output_len": 40}}
    [record] = project.run(model=tiny["causal"], dataset=dataset, sweep={"batch_size": [2]}).records.values()
    value = {name: metric["value"] for name, metric in record["metrics"].items()}
    assert value["energy_per_token"] == pytest.approx(value["energy"] / 80)
    assert value["energy_per_request"] == pytest.approx(value["energy"] / 2)
    assert record["details"]["wh_per_1000_queries"] == pytest.approx(value["energy"] / 2 * 1000 / 3600)
    assert value["prefill_energy"] + value["decode_energy"] == pytest.approx(value["energy"])
    assert value["decode_energy_per_token"] == pytest.approx(value["decode_energy"] / 78)
    assert value["tokens_per_second"] == pytest.approx(80 / value["time"])
    assert value["time_to_first_token"] > 0
    assert all(metric["low"] <= metric["value"] < metric["high"] for metric in record["metrics"].values())
    assert record["subject"] | {"entry": ""} == {
        "kind": "model",
        "workload": "chat",
        "entry": "",
        "implementation": "transformers",
        "axes": {"batch_size": 2},
    }


def test_the_fingerprint_follows_the_work_and_not_what_does_it(project, tiny, generate_calls):
    sweep = {"max_new_tokens": [2, 3], "precision": ["fp32", "bf16"], "batch_size": [1, 2]}
    run = project.run(model=tiny["causal"], **project.prompts(*TEXTS[:2]), split_phases=False, sweep=sweep)
    by_length = {
        (record["subject"]["axes"]["max_new_tokens"], record["fingerprint"]) for record in run.records.values()
    }
    assert len(by_length) == len({fingerprint for _, fingerprint in by_length}) == 2
    assert {call["dtype"] for call in generate_calls} == {"torch.float32", "torch.bfloat16"}
    other = project.run(model=tiny["causal"], **project.prompts(*TEXTS[1:3]), max_new_tokens=2).record
    assert (2, other["fingerprint"]) not in by_length


@pytest.mark.parametrize(("kind", "chat"), [("causal", False), ("causal", True), ("encoder_decoder", False)])
def test_synthetic_lengths_are_exact(project, tiny, generate_calls, kind, chat):
    dataset = {"synthetic": {"n": 6, "input_len": 37, "output_len": 5}}
    record = project.run(model=tiny[kind], dataset=dataset, batch_size=3, chat=chat, quality=False).record
    assert (record["counts"]["input_tokens"], record["counts"]["output_tokens"]) == (6 * 37, 6 * 5)
    assert all(call["attention_mask"].sum(1).tolist() == [37] * 3 for call in generate_calls)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny["causal"])


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(seed=st.integers(), input_len=st.integers(2, 300), by_bytes=st.booleans())
def test_a_synthetic_prompt_has_any_length_asked_for(tokenizer, seed, input_len, by_bytes):
    def count(prompt):
        return len(prompt.text.encode() if by_bytes else tokenizer(prompt.text).input_ids)

    assert count(synthetic_prompt(seed, 0, input_len, lambda text: Prompt(text, 1), count)) == input_len


def test_messages_go_through_the_chat_template(project, tiny, tokenizer, generate_calls):
    dataset = project.prompts({"messages": [{"role": "user", "content": "Why?"}]})
    project.check(model=tiny["causal"], **dataset, max_new_tokens=1)
    assert tokenizer.decode(generate_calls[0]["input_ids"][0]) == "user: Why?\nassistant:"
    assert "no chat template" in " ".join(
        project.run(model=tiny["terse"], **dataset, max_new_tokens=1).record["warnings"]
    )


@pytest.mark.parametrize(("kind", "room"), [("causal", 64 - 4), ("encoder_decoder", 64)])
def test_a_long_prompt_is_cut_to_fit_and_counted(project, tiny, tokenizer, kind, room):
    dataset = project.prompts({"prompt": "word " * 500, "max_new_tokens": 4}, {"prompt": "Why?", "max_new_tokens": 20})
    record = project.run(model=tiny[kind], **dataset, batch_size=2).record
    input_tokens = room + len(tokenizer("Why?").input_ids)
    assert record["counts"] == {"prompts": 2, "input_tokens": input_tokens, "output_tokens": 24, "truncated_prompts": 1}
    assert "1 of 2 prompts were cut to fit 64 tokens." in " ".join(record["notes"])


def test_a_cut_chat_keeps_its_template(project, tiny, tokenizer, generate_calls):
    project.check(model=tiny["causal"], **project.prompts("word " * 500), chat=True, max_new_tokens=4)
    [ids] = generate_calls[0]["input_ids"]
    assert len(ids) == 60
    assert tokenizer.decode(ids).endswith("\nassistant:")


def test_a_model_loads_once_for_all_its_items_and_is_then_freed(project, tiny, generate_calls, monkeypatch):
    loads, load = [], transformers.AutoModelForCausalLM.from_pretrained

    def logged(name, **options):
        loads.append((name, [call for call in generate_calls if call["model"]()]))
        return load(name, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", logged)
    small = {**project.prompts("Why?"), "max_new_tokens": 1}
    project.config("datasets/a.yaml", **small, sweep={"batch_size": [1, 2], "model": [tiny["causal"], tiny["terse"]]})
    project.config("datasets/b.yaml", **small, model=tiny["causal"])
    project.check().result.assert_outcomes(passed=5)
    assert loads == [(tiny["causal"], []), (tiny["terse"], [])]
    gc.collect()
    assert not any(call["model"]() for call in generate_calls)


def test_tokenising_is_outside_the_measured_passes(project, tiny, generate_calls, monkeypatch):
    generated_before, encode = [], transformers.PreTrainedTokenizerBase.__call__

    def logged(*arguments, **options):
        generated_before.append(len(generate_calls))
        return encode(*arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", logged)
    assert project.run(model=tiny["causal"], **project.prompts(*ROWS), split_phases=False).record
    # After the first pass, its slowest batches may be prepared again, to be timed for one-off costs.
    assert not set(generated_before) & set(range(1, 1 + len(ROWS)))
    assert generate_calls[0]["max_new_tokens"] == max(LENGTHS)  # the warm-up


def test_a_folder_beside_the_config_loads_offline(project, tiny, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(tiny["causal"], project.path / "datasets/weights")
    record = project.run(model="weights", n=1, max_new_tokens=2, device_map="auto").record
    assert record["details"]["model"] == "weights"
    assert "device_map is set, but the model runs on cpu alone." in record["notes"]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"model": "./no/such/folder"}, "The model './no/such/folder' cannot be loaded"),
        ({"model": "datasets"}, "cannot be loaded"),
        ({"max_new_tokens": 64}, "leaves no room for a prompt"),
        ({"dataset": "synthetic"}, "input_len is 512, but the model's context of 64 tokens has room for 62"),
    ],
)
def test_what_a_model_cannot_do_fails_its_item(project, tiny, changes, phrase):
    run = project.check(**{"model": tiny["causal"], "n": 1, "max_new_tokens": 2, **changes})
    run.assert_refused(phrase)
    run.result.assert_outcomes(failed=1)


def test_a_tokenizer_with_tokens_that_the_model_lacks_is_refused(project, tiny):
    larger = transformers.AutoTokenizer.from_pretrained(tiny["causal"])
    larger.add_tokens(["Why?"])
    larger.save_pretrained(project.path / "larger")
    run = project.check(model=tiny["causal"], tokenizer="larger", **project.prompts("Why?"), max_new_tokens=1)
    run.assert_refused("token 600, and the model knows only 600")


def test_a_worker_with_one_gpu_refuses_to_spread_a_model(project, tiny, gpus):
    gpus("a100")
    project.config(model=tiny["causal"], n=1, device_map="auto")
    result = project.pytester.runpytest_subprocess("--energybench", "--energybench-device=cpu", "-n1")
    result.stdout.fnmatch_lines(["device_map spreads the model*without -n."])


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    project.check(model="./m", n=1).assert_refused("pytest-energybench[models]")


def test_what_code_ran_is_stored_and_a_change_of_it_is_shown(project, tiny):
    settings = {"model": tiny["causal"], "n": 1, "max_new_tokens": 2}
    details = project.run("--benchmark-save=base", **settings).record["details"]
    assert (details["attention"], details["hub_kernels"], details["compiled"]) == ("sdpa", False, False)
    run = project.run("--benchmark-compare", **settings, options={"attn_implementation": "eager"})
    assert "attention changed from sdpa to eager." in run.record["verdict"]["notes"]


@pytest.mark.thorough
def test_a_cached_model_asks_the_hub_for_none_of_its_files(project, tiny, monkeypatch):
    cached = project.path / "hub/models--someone--tiny"
    shutil.copytree(tiny["causal"], cached / "snapshots" / ("0" * 40))
    project.write("hub/models--someone--tiny/refs/main", "0" * 40)
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        run = project.run(model="someone/tiny", n=1, max_new_tokens=2, new_process=True)
        hub.shutdown()
    assert run.record["counts"]["output_tokens"] == 2
    assert [path for path in asked if "tiny" in path] == []


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "GPT2ForSequenceClassification"])
def test_a_model_that_generates_no_text_is_refused(project, kind):
    model = getattr(transformers, kind)
    sizes = {"vocab_size": 600, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model(model.config_class(**sizes)).save_pretrained("saved")
    tiny_tokenizer(None).save_pretrained("saved")
    project.check(model=str(project.path / "saved"), n=1).assert_refused(f"is a {kind}", "energybench fixture")


def test_settings_reach_generate_and_tokens_are_timed(project, tiny, generate_calls):
    settings = {"model": tiny["causal"], **project.prompts(*ROWS), "slo": {"itl_p50": "10 s"}, "split_phases": False}
    record = project.run(**settings, generate={"use_cache": False}).record
    assert {call["use_cache"] for call in generate_calls} == {False}
    ttft, itl, latency = (record["metrics"][f"{name}_p50"]["value"] for name in ("ttft", "itl", "latency"))
    assert 0 < itl < ttft + itl < latency
    project.run(**settings, generate={"num_beams": 2}).assert_refused("the SLO limits itl_p50")


def test_sampling_is_seeded_and_its_quality_is_taken_greedily(project, tiny):
    sweep = {"generate": [{}, {"do_sample": True, "temperature": 5.0}]}
    run = project.run("-v", model=tiny["causal"], **project.prompts(*ROWS), sweep=sweep)
    assert "generate_do_sample_true_temperature_5.0" in list(run.records)[1]
    assert "replies diverge 0% from" in run.output


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"options": {"use_cache": False}}, "Write `generate: {use_cache: ...}`"),
        ({"options": {"no_such_argument": 1}}, "no_such_argument"),
        ({"generate": {"temperature": 0.5}}, "would have no effect"),
        ({"generate": {"num_beam": 2}}, "Did you mean 'num_beams'?"),
        ({"generate": {"max_new_tokens": 2}}, "the config's max_new_tokens"),
        ({"compile": True, "generate": {"cache_implementation": "dynamic"}}, "`compile` had no effect"),
        ({"options": {"attn_implementation": "flash_attention_2"}}, "Install "),
    ],
)
def test_a_setting_that_would_not_work_is_refused_with_its_cause(project, tiny, settings, phrase):
    project.run(model=tiny["causal"], **project.prompts("one"), max_new_tokens=2, **settings).assert_refused(phrase)


@pytest.mark.slow
def test_compiling_is_warm_up_and_changes_no_reply(project, tiny):
    settings = {"model": tiny["causal"], **project.prompts("one two"), "max_new_tokens": 8}
    run = project.run("--energybench-max-time=1", **settings, sweep={"compile": [True, False]})
    compiled, eager = run.records.values()
    assert (compiled["details"]["compiled"], eager["details"]["compiled"]) == (True, False)
    assert compiled["details"]["replies_sha256"] == eager["details"]["replies_sha256"]
    assert compiled["metrics"]["time"]["value"] < 10 * eager["metrics"]["time"]["value"]


@pytest.mark.parametrize("kind", ["Whisper", "ViT", "Wav2Vec2"])
def test_a_model_of_another_kind_gets_the_pointer_to_the_fixture(project, kind):
    getattr(transformers, f"{kind}Config")().save_pretrained(project.path / "other")
    project.check(model="other", n=1).assert_refused("does not generate text from text", "the energybench fixture")


def test_a_static_cache_is_not_compiled_unasked():
    config = ModelConfig(model="m", generate={"cache_implementation": "static"})
    assert generation_settings(transformers, config)["disable_compile"]
    assert "disable_compile" not in generation_settings(transformers, config.model_copy(update={"compile": True}))
