"""The examples in the docs and the repository, on real models and a real server where they can run."""

import re
import shutil
from pathlib import Path

import gguf_files
import pytest
import yaml

from pytest_energybench.models.formats.model_config import ModelConfigFile
from pytest_energybench.models.formats.sweep import read_config

ROOT = Path(__file__).parents[2]
FAKE_VLLM = """
from types import SimpleNamespace as SamplingParams

class LLM:
    def __init__(self, model, enable_prefix_caching):
        assert not enable_prefix_caching

    def generate(self, texts, settings, use_tqdm):
        replies = [SamplingParams(token_ids=(7,) * each.max_tokens, text="") for each in settings]
        return [SamplingParams(prompt_token_ids=[1, 2], outputs=[reply]) for reply in replies]
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_docs_name_every_key():
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("models.md", "servers.md"))
    assert [key for key in ModelConfigFile.model_fields if f"`{key}`" not in text] == ["schema_url"]


def test_the_documented_config_and_prompt_file(project, tiny):
    config, [prompts] = blocks("models.md", "yaml")[0], blocks("models.md", "jsonl")
    project.write("datasets/chat.yaml", config)
    assert project.ids()[1] == "datasets/chat.yaml::transformers[chat-batch_size_8-a0f51c]"
    project.write("prompts.jsonl", prompts)
    assert [length for _, length in project.asked(dataset="prompts.jsonl", n="all")] == [100, 128, 20]


def test_the_documented_load_trace_and_quality(project):
    project.write("trace.jsonl", blocks("servers.md", "jsonl")[0])
    load, quality = map(yaml.safe_load, (blocks("servers.md", "yaml")[2], blocks("quality.md", "yaml")[0]))
    assert len(project.ids(**load, **quality)) == 1
    asked = project.asked(dataset="trace.jsonl", n="all")
    assert [(len(text.split()), length) for text, length in asked] == [(1200, 50), (700, 20), (3, 128), (7, 128)]


def test_the_documented_vllm_engine(project):
    project.write("vllm.py", FAKE_VLLM)
    project.write("conftest.py", blocks("servers.md", "python")[1])
    counts = project.run(n=3, max_new_tokens=5).record["counts"]
    assert (counts["input_tokens"], counts["output_tokens"]) == (6, 15)


def test_the_example_has_ai_energy_scores_settings():
    _, [point] = read_config(ROOT / "examples/aienergyscore.yaml")
    config = point.config
    assert (config.dataset, config.n, config.batch_size, config.max_new_tokens) == ("aienergyscore", 1000, 1, 10)
    assert config.ignore_eos


@pytest.mark.hub
@pytest.mark.thorough
def test_the_shipped_configs_on_a_real_model(project):
    shutil.copytree(ROOT / "datasets/models", project.path / "datasets")
    run = project.run()
    run.result.assert_outcomes(passed=4)
    builtin, own, one, four = (record["counts"] for record in run.records.values())
    assert (builtin["input_tokens"], builtin["output_tokens"]) == (267 + 45, 8)  # the original's first two lengths
    assert own["output_tokens"] == 6 + 4 + 4 + 2
    assert one == four == {"prompts": 4, "input_tokens": 64, "output_tokens": 16, "truncated_prompts": 0}


@pytest.mark.hub
@pytest.mark.thorough
def test_a_real_encoder_decoder_from_the_hub_and_then_offline(project, monkeypatch):
    dataset = {"synthetic": {"n": 2, "input_len": 33, "output_len": 4}}
    counts = project.run(model="google-t5/t5-small", dataset=dataset, batch_size=2).record["counts"]
    assert (counts["input_tokens"], counts["output_tokens"]) == (66, 8)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    project.check().result.assert_outcomes(passed=1)


@pytest.mark.hub
@pytest.mark.slow
def test_the_documented_fixture_starts_a_real_server(project):
    project.write("conftest.py", blocks("servers.md", "python")[0])
    served = yaml.safe_load(blocks("servers.md", "yaml")[1]) | {"base_url": None, "sweep": None, "split_phases": False}
    # Left to itself, the model answers this in about 8 tokens.
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_new_tokens": 14}
    project.config("datasets/a.yaml", **served | project.prompts(question) | {"sweep": {"ignore_eos": [True, False]}})
    dataset = {"synthetic": {"n": 2, "input_len": 20, "output_len": 4}}
    project.config("datasets/b.yaml", **served | {"dataset": dataset, "concurrency": 2})
    run = project.run()
    run.result.assert_outcomes(passed=3)
    held, natural, synthetic = run.records.values()
    assert natural["counts"]["output_tokens"] < held["counts"]["output_tokens"] == 14
    assert held["details"]["request_fields"] == ["generation_config"]
    assert (synthetic["counts"]["input_tokens"], synthetic["counts"]["output_tokens"]) == (40, 8)
    assert all(record["metrics"]["energy_per_token"]["value"] > 0.01 for record in run.records.values())


needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's programs")


@pytest.fixture
def llama_config(project, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")  # idle ones would spin beside the other tests
    [config] = (yaml.safe_load(block) for block in blocks("servers.md", "yaml") if "llama-server" in block)
    shared = "You are a helpful assistant, and you answer each question in a few plain words. "
    return config | project.prompts(*(shared + question for question in ("Why is the sky blue?", "What is rain?")))


@pytest.mark.hub
@needs_llama
def test_a_real_llama_server_at_a_request_rate_with_its_cache(project, llama_config):
    gguf_files.write_models(project.path, layers=1)
    llama_config["server"]["command"] += ["--parallel", 1]
    settings = {"sweep": {"options.weights": ["f16.gguf"]}, "max_new_tokens": 4, "quality": False}
    record = project.run(**llama_config | settings, request_rate=10, prefix_cache=True).record
    assert record["versions"]["server"].startswith("b")
    assert record["counts"]["output_tokens"] == 8
    assert 0.3 < record["details"]["prefix_cache_hit_rate"] < 0.5, "the second request's alone"


@pytest.mark.hub
@pytest.mark.slow
@needs_llama
def test_the_documented_sweep_shows_what_quantising_changes(project, llama_config):
    gguf_files.write_models(project.path, "Q4_0")
    run = project.run(**llama_config, max_new_tokens=4, split_phases=False)
    run.result.assert_outcomes(passed=2)
    assert 10 < int(re.search(r"replies diverge (\d+)% from the first", run.output)[1]) < 35
