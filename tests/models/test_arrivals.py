"""When requests are due, and the prompt files and lengths that say so."""

import json
import statistics
from itertools import pairwise

import pytest
from hypothesis import settings

from pytest_energybench.errors import InputError
from pytest_energybench.models.arrivals import at_rate_s
from pytest_energybench.models.formats.prompt_files import read_prompts
from pytest_energybench.models.formats.timestamps import recorded_times_s

SEEDED = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (4, 0.5), (float("inf"), 0)])
def test_gaps_have_the_rate_and_the_burstiness(burstiness, variation):
    due_s = at_rate_s(20_000, 8, burstiness, seed=1)
    gaps_s = [later - earlier for earlier, later in pairwise([0, *due_s])]
    assert due_s[-1] == pytest.approx(2500)
    assert statistics.stdev(gaps_s) * 8 == pytest.approx(variation, abs=0.06)
    assert due_s == at_rate_s(20_000, 8, burstiness, seed=1)


def replayed(tmp_path, *rows, unit=None):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return recorded_times_s([prompt.timing for prompt in read_prompts(path)], path, unit, replay_speed=1)


@pytest.mark.parametrize(
    "timestamps",
    [
        (0, 1500),
        ("100", 1600.0),
        (1.7e12, 1.7e12 + 1500),
        (1.7e9, 1.7e9 + 1.5),
        ("2026-01-01T10:00:00Z", "2026-01-01 11:00:01.5+01:00"),
    ],
    ids=str,
)
def test_timestamps_as_logs_write_them(tmp_path, timestamps):
    assert replayed(tmp_path, *({"text": "a", "timestamp": one} for one in timestamps)) == pytest.approx([0, 1.5])


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"text": "a"}, "no `timestamp`"),
        ({"text": "a", "timestamp": "noon"}, "ISO 8601"),
        ({"text": "a", "timestamp": True}, "ISO 8601"),
        ({"input_length": 0}, "input_length should be"),
        ({"input_length": 4, "hash_ids": "1 2"}, "hash_ids should be"),
        ({"turns": 3}, "turns should be"),
        ({"turns": [{"role": "system", "text": "a"}]}, "nothing to reply to"),
        ({"turns": [{"text": "a"}, {"text": "b", "delay": -1}]}, r"turns\[1\]: delay"),
        ({"texts": [1]}, "each of texts"),
    ],
)
def test_a_bad_line_of_a_trace_is_named(tmp_path, row, phrase):
    with pytest.raises(InputError, match=f"line 2: .*{phrase}"):
        replayed(tmp_path, {"text": "a", "timestamp": 0}, row)


def test_a_traces_keys_beside_a_prompt_are_only_notes(project):
    notes = {"prompt": "a", "turns": 3, "input_length": "long", "timestamp": "noon", "delay": "none", "texts": 1}
    assert project.asked(**project.prompts(notes, {"texts": [{"name": "t", "contents": ["b"]}]})) == [
        ["a", 128],
        ["b", 128],
    ]


def test_synthetic_lengths_may_have_a_seeded_spread(project):
    def lengths(seed):
        dataset = {"synthetic": {"n": 200, "input_len": 20, "output_len": 10, "range_ratio": "50%", "seed": seed}}
        return [(len(text.split()), length) for text, length in project.asked(dataset=dataset)]

    inputs, outputs = zip(*(first := lengths(1)), strict=True)
    assert (set(inputs), set(outputs)) == (set(range(10, 31)), set(range(5, 16)))
    assert first == lengths(1) != lengths(2)
