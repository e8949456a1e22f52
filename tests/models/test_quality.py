"""The check of a model's replies, against a baseline and within a sweep."""

import re

import pytest

from pytest_energybench.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Not saving anything")
GATE = ("--benchmark-compare", "--energybench-compare-fail=energy_per_token:100000%")
# Each word follows from the text so far, so one other word changes all the rest, as in a real model.
ENGINE = """
import random, zlib
from pytest_energybench import engine

@engine
def words(config):
    fault = config.options.get("fault")

    def reply(text, length):
        start = len(text)
        for _ in range(length):
            state = zlib.crc32(text.encode()) + config.options.get("sampled", 0) * random.randrange(10**6)
            text += f" w{state % 1000}" + "x" * (state // 1000 % 100 < config.options.get("wrong", 0))
        input_tokens, words = round(start * config.options.get("split", 1)), text[start:].split()
        broken = {"ends": words[:1], "repeats": words[:1] * length, "shouts": ["!"] * length, "is_empty": []}
        broken["goes_astray"] = words[:10] + [f"z{word}" for word in words[10:]]
        words = ["<think>", "Let", "me", "see"] * config.options.get("opening", 0) + broken.get(fault, words)
        return {"text": " ".join(words[:length]), "output_tokens": length, "input_tokens": input_tokens}

    def generate(prompts):
        assert not config.options.get("own_only") or all("private" in prompt for prompt in prompts)
        return [reply(prompt, prompt.max_new_tokens) for prompt in prompts]
    return generate
"""


@pytest.fixture
def compared(project):
    """Saves a baseline with the first settings, and gates a run with the second."""
    project.write("conftest.py", ENGINE)

    def compared(before, after, *flags, prompts=3):
        dataset = project.prompts(*(f"private {index}" for index in range(prompts))) | {"max_new_tokens": 40}
        project.run("--benchmark-save=main", **dataset, **before, split_phases=False)
        run = project.run(*GATE, *flags, **dataset, **after, split_phases=False)
        [record] = run.records.values()
        return run, record

    return compared


@pytest.mark.parametrize("prompts", [1, 100])
def test_garbage_fails_and_a_rare_other_word_passes(compared, prompts):
    run, record = compared({}, {"options": {"wrong": 8}, "batch_size": 7}, prompts=prompts)
    assert run.result.ret == 0
    assert 0.02 < record["verdict"]["divergence"]["share"] < 0.16
    run, record = compared({}, {"options": {"wrong": 90}}, prompts=prompts)
    run.assert_refused("quality: the replies diverge", "--energybench-accept")
    assert (record["verdict"]["codes"], record["sampling"]["attempts"]) == (["quality"], 1)


def test_the_threshold_can_be_set_and_the_change_accepted(compared):
    lowered = {"options": {"wrong": 20}, "quality": {"max_divergence": "2%"}}
    compared({}, lowered)[0].assert_refused("is past quality.max_divergence of 2%")
    assert compared({}, lowered, "--energybench-accept=*")[0].result.ret == 0
    assert compared({}, {"options": {"wrong": 90}, "quality": {"max_divergence": 1}})[0].result.ret == 0


def test_the_users_prompts_and_their_replies_are_stored_only_when_asked_for(compared, project):
    run, _ = compared({}, {"options": {"wrong": 90}}, "--energybench-report=run.md", "--junitxml=junit.xml")
    run.assert_refused("quality: the replies diverge")
    files = [project.path / name for name in ("run.out", "run.md", "junit.xml")] + [*project.path.glob(".bench*/*/*")]
    assert not re.findall(r"private \d| w\d+", run.output + "".join(path.read_text() for path in files))

    asked = {"quality": {"excerpts": 1}}
    compared(asked, asked | {"options": {"wrong": 90}})[0].assert_refused("To 'private 0' it said")


@pytest.mark.parametrize(
    ("before", "after", "phrase"),
    [
        ({"options": {"sampled": 1}}, {"options": {"sampled": 1}}, "differ each time"),
        ({"quality": False}, {"options": {"wrong": 90}}, "only one of the two"),
        ({"options": {"own_only": 1}}, {"options": {"own_only": 1}}, "rests on the measured replies alone"),
    ],
)
def test_what_cannot_be_compared_says_so_and_does_not_fail(compared, before, after, phrase):
    run, record = compared(before, after)
    assert run.result.ret == 0
    assert phrase in str(record["verdict"]["notes"] + record["notes"])


@pytest.mark.parametrize("opening", [0, 2], ids=["", "after an opening"])
@pytest.mark.parametrize("fault", ["ends", "repeats", "shouts", "is_empty", "goes_astray"])
def test_replies_that_break_fail(compared, fault, opening):
    _, record = compared(
        {"options": {"opening": opening}}, {"options": {"opening": opening, "fault": fault}}, prompts=16
    )
    assert (record["verdict"]["failed"], record["verdict"]["codes"]) == (True, ["quality"])


@pytest.mark.parametrize("how", [{"own_only": 1}, {"sampled": 1}], ids=["no probes", "sampled"])
def test_garbage_fails_where_few_or_no_words_can_be_compared(compared, how):
    compared({"options": how}, {"options": how | {"fault": "shouts"}})[0].assert_refused("or repeat themselves")


def test_quality_cannot_be_switched_off_in_silence(compared):
    compared({}, {"quality": False})[0].assert_refused("quality could be compared before, and now cannot")


@pytest.mark.parametrize("faults", [["shouts", "a", "b"], ["a", "shouts", "b"], ["repeats", "shouts", "a"]], ids=str)
def test_garbage_is_never_a_sweeps_cheapest_and_fails_both_commands(project, faults):
    project.write("conftest.py", ENGINE)
    run = project.run("--benchmark-save=main", n=4, max_new_tokens=12, sweep={"options.fault": faults})
    run.assert_refused("or repeat themselves")
    assert not re.search(r"=(shouts|repeats) .*cheapest", run.output)
    assert main(["compare", "0001", "0001"]) == 1


def test_an_engine_that_turns_random_fails(compared):
    compared({}, {"options": {"sampled": 1}})[0].assert_refused("quality: the replies diverge")


def test_garbage_under_another_name_or_tokenizer_fails(compared):
    named = {"backend": "words", "model": "one"}
    compared(named, named | {"model": "two", "options": {"wrong": 90}})[0].assert_refused("max_divergence of 55%")
    run, _ = compared(named, named | {"model": "two", "options": {"wrong": 90, "split": 1.2}}, prompts=40)
    run.assert_refused("quality could be compared before, and now cannot", "another tokenizer")


def test_a_sweeps_garbage_fails_the_run_where_a_threshold_is_set(project):
    project.write("conftest.py", ENGINE)
    settings = {"n": 2, "max_new_tokens": 8, "sweep": {"options.wrong": [0, 90], "chat": [False, True]}}
    run = project.run(**settings)
    assert run.result.ret == 0
    assert run.output.count("other replies") == 2
    project.run(**settings, quality={"max_divergence": "30%"}).assert_refused("wrong_90", "from those of words[")


@pytest.mark.hub
@pytest.mark.thorough
def test_a_real_model_in_bf16_passes_and_with_one_layer_fails(project):
    settings = {"model": "distilbert/distilgpt2", "dataset": {"synthetic": {"n": 1, "input_len": 4, "output_len": 2}}}
    project.run("--benchmark-save=main", **settings, split_phases=False)
    rounded = project.run(*GATE, **settings, precision="bf16", batch_size=2, split_phases=False).record
    assert 0 < rounded["verdict"]["divergence"]["high"] < 0.35
    project.run(*GATE, **settings, options={"n_layer": 1}, new_process=True).assert_refused(
        "quality: the replies diverge"
    )
