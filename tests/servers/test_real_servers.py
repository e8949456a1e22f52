"""Real vLLM on a simulated card, and real Ollama on the CPU. `dev.py servers` installs and runs them."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import real_servers
import yaml
from test_manual import blocks

pytestmark = [pytest.mark.real_servers, pytest.mark.hub, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return real_servers.write_small_model(tmp_path_factory.mktemp("small"))


@pytest.fixture
def vllm(small_model, tmp_path_factory, gpus, monkeypatch):
    gpus("h100-sxm")
    command = real_servers.write_vllm_command(tmp_path_factory.mktemp("bin"), small_model)
    monkeypatch.setenv("PATH", str(command.parent), prepend=os.pathsep)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not real_servers.OLLAMA.exists():
        pytest.skip("needs Ollama, which `dev.py setup-servers` installs where there is micromamba")
    return {"model": "smol", "server": real_servers.ollama_with_the_model(tmp_path_factory.mktemp("ollama"))}


def records(path):
    return [row["extra_info"]["energybench"] for row in json.loads(path.read_text())["benchmarks"]]


def measure(pytester, prompts, **settings):
    pytester.makefile(".jsonl", prompts="\n".join(json.dumps({"prompt": text}) for text in prompts))
    config = {"dataset": "prompts.jsonl", "n": "all", "max_new_tokens": 4, "quality": False, **settings}
    pytester.makefile(".energy.yaml", chat=yaml.safe_dump(config))
    return pytester.runpytest_subprocess("--energybench", "--energybench-max-time=1", "--benchmark-json=run.out")


def test_the_guide_to_serving_word_for_word(pytester, vllm, monkeypatch):
    _, search, gate = (shlex.split(block)[1:] for block in blocks("docs/guide-serving.md", "sh"))
    [text] = blocks("docs/guide-serving.md", "yaml")
    (config := pytester.path / "chat.energy.yaml").write_text(text)
    monkeypatch.setenv("PYTEST_ADDOPTS", "--benchmark-json=run.out --energybench-max-time=3", prepend=" ")
    found = pytester.runpytest_subprocess(*search)
    found.assert_outcomes(passed=2)
    found.stdout.fnmatch_lines(
        ["*max_num_seqs=*cheapest in SLO* requests */million tokens*", "chat: choose max_num_seqs=*"]
    )
    few, many = records(pytester.path / "run.out")
    assert few["versions"]["server"].startswith("0.28")
    assert few["meter"]["kind"] == "nvml"
    assert many["metrics"]["energy_per_token"]["value"] < few["metrics"]["energy_per_token"]["value"]
    assert "Energy per token against load" in (pytester.path / "energy.html").read_text()

    config.write_text(text := re.sub(r"(max_num_seqs: \[\d+), \d+", r"\1", text))
    for arguments in (
        "init -qb main",
        "add chat.energy.yaml",
        "-c user.name=a -c user.email=a@example.com commit -qm a",
    ):
        subprocess.run(["git", *arguments.split()], check=True)
    config.write_text(text.replace("server:\n", "server:\n  env: {STEP_MS: 12}\n"))  # each step takes 50% longer
    gated = pytester.runpytest_subprocess(*gate)
    gated.assert_outcomes(failed=1)
    changes = records(pytester.path / "run.out")[0]["verdict"]["changes"]
    assert changes["energy_per_token"]["status"] == "regressed"
    assert changes["itl_p50"]["share"] > 0.1
    gated.stdout.fnmatch_lines(["REGRESSED *", "  Latency against the baseline: *latency_p50 +*%*"])


def test_a_vllm_that_cannot_start_shows_its_engines_error(pytester, vllm):
    command = ["vllm", "serve", "m", "--host", "127.0.0.1", "--port", "{port}"]
    result = measure(pytester, ["a"], server={"command": command, "env": {"VLLM_CPU_KVCACHE_SPACE": "9999"}})
    result.assert_outcomes(failed=1)
    cause, log = re.search(
        r"The first error in its log is: (.*) Its whole log is in (\S+)", result.stdout.str()
    ).groups()
    assert re.search("EngineCore.*ValueError: .*memory", cause)
    assert "Engine core initialization failed" in Path(log).read_text()


def test_ollamas_prompt_cache_does_none_of_the_work(pytester, ollama):
    shared = "Answer briefly and in plain words. " * 40
    measure(pytester, [f"{shared}What is {number} plus one?" for number in range(2)], **ollama).assert_outcomes(
        passed=1
    )
    [alike] = records(pytester.path / "run.out")
    measure(pytester, [f"{number}: what is one more? {shared}" for number in range(2)], **ollama).assert_outcomes(
        passed=1
    )
    [apart] = records(pytester.path / "run.out")
    assert alike["metrics"]["prefill_energy"]["value"] > apart["metrics"]["prefill_energy"]["value"] / 2
    assert re.fullmatch(r"0\.\d+\.\d+", alike["versions"]["server"])


def test_ollama_is_found_to_cut_a_long_prompt(pytester, ollama):
    result = measure(pytester, ["The river rose in the night. " * 120], **ollama)
    result.assert_outcomes(failed=1)
    tokens = int(re.search(r"cuts a long prompt to .* `context_length: (\d+)`", result.stdout.str())[1])
    assert 256 <= tokens <= 512
