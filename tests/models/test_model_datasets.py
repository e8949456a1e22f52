"""The three dataset modes, seen from what reaches an engine."""

import hashlib
import json
import os
import socket
import tracemalloc

import pytest

from pytest_energybench.models.formats import aienergyscore
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.prompt_sets import Selector


def texts(asked):
    return [text for text, _ in asked]


def test_the_default_is_the_first_hundred_built_in_prompts_with_no_network(project, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the dataset needs no network"))
    project.write("datasets/chat.yaml", "backend: counting\nrandom_seed: 7\n")
    shipped = json.loads(aienergyscore.BUILT_IN_FILE.read_bytes())
    assert project.asked() == [[text, 128] for text in shipped[:100]]


@pytest.mark.parametrize(("n", "count"), [(200, 200), (1000, 1000), ("all", 1000), ("ALL", 1000), ("4", 4), (4.0, 4)])
def test_n_takes_the_first_prompts(project, n, count):
    assert texts(project.asked(dataset="AIEnergyScore", n=n)) == aienergyscore.built_in_texts()[:count]


def test_n_can_be_swept(project):
    shipped = aienergyscore.built_in_texts()
    assert texts(project.asked(sweep={"n": [1, 2]})) == [shipped[0], shipped[0], shipped[1]]


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"n": 1001}, ["fewer than the 1001 asked for", "holds only 1000 prompts", "line 1, n"]),
        ({"sweep": {"n": [1, 1001]}}, ["holds only 1000 prompts"]),
        ({"dataset": "prompts.jsonl", "n": 3}, ["holds only 2 prompts"]),
        ({"dataset": "prompts.jsonl"}, ["fewer than the default of 100", "`n: all`"]),
        ({"dataset": "prompt.jsonl"}, ["there is no file 'prompt.jsonl'", "Did you mean 'prompts.jsonl'?"]),
        ({"dataset": "aienergyscor"}, ["Did you mean 'aienergyscore'?"]),
        # What the specification defers.
        ({"dataset": "sharegpt"}, ["no built-in dataset of that name"]),
        ({"dataset": "AIEnergyScore/text_generation"}, ["Save a hub dataset as JSONL first"]),
        ({"dataset": "aienergyscore", "shuffle": True}, ["unknown key 'shuffle'"]),
    ],
)
def test_a_dataset_that_cannot_be_had_is_an_error_at_collection(project, settings, phrases):
    project.prompts("one", "two")
    project.check("--collect-only", **settings).assert_refused("chat.yaml", *phrases)


def test_an_altered_built_in_file_is_refused(project, monkeypatch):
    project.write("aienergyscore.json", json.dumps(["altered"] * 1000))
    project.write("aienergyscore.sha256", aienergyscore.BUILT_IN_FILE.with_suffix(".sha256").read_text())
    monkeypatch.setattr(aienergyscore, "BUILT_IN_FILE", project.path / "aienergyscore.json")
    project.check(dataset="aienergyscore").assert_refused("does not match its checksum")


def test_every_result_on_the_built_in_prompts_says_length_matched(project):
    project.asked(n=2)
    run = project.run()
    assert run.record["details"]["dataset"] == "aienergyscore (length-matched)"
    assert sum("length-matched" in note for note in run.record["notes"]) == 1
    assert "length-matched" in run.output


@pytest.mark.parametrize(("field", "header"), [("text", []), ("prompt", [{"_source": "hub", "_licence": "none"}])])
def test_the_original_is_recognised_by_its_fingerprint(project, monkeypatch, field, header):
    stand_in = [f"prompt {row}" for row in range(1000)]
    digest = hashlib.sha256("".join(f"{text}\0" for text in stand_in).encode()).hexdigest()
    monkeypatch.setattr(aienergyscore, "ORIGINAL_SHA256", digest)
    rows = [*header, *({field: f" {text} \n"} for text in stand_in)]
    assert texts(project.asked(**project.prompts(*rows) | {"n": 1})) == [" prompt 0 \n"]
    assert project.run().record["details"]["dataset"] == "aienergyscore (original)"
    project.prompts(*rows[:-1], "another")
    assert project.run().record["details"]["dataset"] == "prompts.jsonl"


def test_a_file_is_read_in_order_and_a_line_may_set_its_length(project):
    dataset = project.prompts("z", {"prompt": "a", "max_new_tokens": 2}, "m")
    assert project.asked(**dataset, max_new_tokens=5) == [["z", 5], ["a", 2], ["m", 5]]


def test_a_path_is_from_the_working_directory_and_then_from_the_config(project):
    project.prompts("beside the config", name="datasets/in/prompts.jsonl")
    assert texts(project.asked(dataset="in/prompts.jsonl", n=1)) == ["beside the config"]
    project.prompts("in the working directory", name="in/prompts.jsonl")
    assert texts(project.asked(dataset=".\\in\\prompts.jsonl", n=1)) == ["in the working directory"]
    assert texts(project.asked(dataset=str(project.path / "datasets/in/prompts.jsonl"), n=1)) == ["beside the config"]


def test_a_bad_line_is_a_collection_error_that_gives_its_number(project):
    project.write("prompts.jsonl", '{"prompt": "a"}\n\n{"promt": "b"}\n')
    project.check("--collect-only", dataset="prompts.jsonl", n=2).assert_refused("prompts.jsonl: line 3", "'promt'")


def test_the_first_lines_of_a_gigabyte_are_read_without_loading_it(project):
    project.prompts(*["a prompt"] * 100)
    os.truncate(project.path / "prompts.jsonl", 2**30)
    tracemalloc.start()
    selection = Selector(project.path / "chat.yaml", project.path).select(ModelConfig(dataset="prompts.jsonl"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(selection.prompts) == 100
    assert peak_bytes < 2**20


@pytest.mark.parametrize("dataset", ["synthetic", {"synthetic": None}, {"synthetic": {}}])
def test_bare_synthetic_has_defaults(project, dataset):
    asked = project.asked(dataset=dataset)
    assert [(len(text.split()), length) for text, length in asked] == [(512, 128)] * 100
    assert len({text[:40] for text in texts(asked)}) == 100


@pytest.mark.parametrize(
    ("own", "outer", "expected"),
    [
        ({}, {"n": 3, "max_new_tokens": 7}, [7] * 3),
        ({"n": 2, "output_len": 4}, {"n": 3, "max_new_tokens": 7}, [4] * 2),
        ({"n": 2000}, {}, [128] * 2000),
        ({"n": 2}, {"n": "all"}, [128] * 2),
        ({}, {"n": "all"}, [128] * 100),
    ],
)
def test_synthetic_inherits_what_it_does_not_set(project, own, outer, expected):
    asked = project.asked(dataset={"synthetic": {"input_len": 4, **own}}, **outer)
    assert [length for _, length in asked] == expected


def test_the_seed_alone_decides_synthetic_prompts(project):
    def made(random_seed=None, **own):
        return texts(project.asked(dataset={"synthetic": {"n": 2, "input_len": 5, **own}}, random_seed=random_seed))

    assert (
        made()
        == made(random_seed=1, seed=42)
        == ["there practice all education sense", "report work water girl leader"]
    )
    assert made(random_seed=0) == made(seed=0) != made()
