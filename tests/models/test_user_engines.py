import sys
import types

import pytest


@pytest.fixture
def two_prompts(project):
    return {**project.prompts("one two", {"prompt": "three", "max_new_tokens": 2}), "max_new_tokens": 4}


def declare(project, generate):
    project.pytester.makeconftest(f"""
        import time, types
        import numpy
        from pytest_energybench import engine

        def burn(seconds):
            until = time.process_time() + seconds
            while time.process_time() < until:
                pass

        @engine
        def mine(config):
            return {generate}
    """)


@pytest.mark.parametrize(
    "generate",
    [
        "lambda prompts: [[7] * prompt.max_new_tokens for prompt in prompts]",
        "lambda prompts: (prompt.max_new_tokens for prompt in prompts)",
        "lambda prompts, max_new_tokens: numpy.ones((len(prompts), max_new_tokens), int)",
        "lambda prompt, max_new_tokens: {'output_tokens': max_new_tokens, 'input_tokens': 1, 'text': prompt}",
        "types.SimpleNamespace(generate=lambda prompts: [{'token_ids': range(p.max_new_tokens)} for p in prompts])",
    ],
)
def test_the_ways_to_write_generate(project, two_prompts, generate):
    declare(project, generate)
    record = project.run(**two_prompts).record
    assert (record["counts"]["prompts"], record["counts"]["output_tokens"]) == (2, 6)
    assert record["subject"]["implementation"] == "mine"


def test_a_tokenizer_counts_what_the_engine_does_not(project, tiny):
    declare(project, "lambda prompts: ['a' for prompt in prompts]")
    dataset = {"synthetic": {"n": 3, "input_len": 21, "output_len": 1}}
    counts = project.run(dataset=dataset, tokenizer=tiny["causal"]).record["counts"]
    assert (counts["input_tokens"], counts["output_tokens"]) == (63, 3)


@pytest.mark.parametrize(
    ("generate", "phrase"),
    [
        ("None", "return a function generate(prompts)"),
        ("lambda: []", "takes ()"),
        ("lambda prompts, lengths: []", "may take max_new_tokens"),
        ("lambda prompts: [[1]]", "returned 1 replies for 2 prompts"),
        ("lambda prompts: ['some words' for prompt in prompts]", "tokens cannot be counted"),
        ("lambda prompts: [0, 0]", "Every reply was empty"),
    ],
)
def test_what_cannot_be_counted_fails(project, two_prompts, generate, phrase):
    declare(project, generate)
    project.check(**two_prompts).assert_refused(phrase)


def test_engines_are_found_and_set_up_as_fixtures_are(project):
    project.write("datasets/conftest.py", """
import pytest
from pytest_energybench import engine

@pytest.mark.parametrize("block", [1, 2])
@engine
def tuned(config, block, tmp_path):
    print(f"set up {block} for {config.options['who']} with {tmp_path.is_dir()}")
    yield lambda prompts: [1] * len(prompts)
    print(f"torn down {block}")

@engine("other_*")
def picky(): ...
""")  # fmt: skip
    project.config("above.energy.yaml", n=1)
    run = project.check("-sv", "-rs", n=1, options={"who": "me"})
    run.result.assert_outcomes(passed=2, skipped=1)
    run.result.stdout.fnmatch_lines(["*tuned*chat*set up 1 for me with True", "*torn down 1", "*set up 2*"])
    assert "above.energy.yaml names no `model`" in run.output


def test_xdist_workers_agree_on_the_items(project, two_prompts):
    declare(project, "lambda prompts: burn(0.01) or [prompt.max_new_tokens for prompt in prompts]")
    run = project.run("-n2", **two_prompts, sweep={"max_new_tokens": [1, 3]})
    assert sorted(record["counts"]["output_tokens"] for record in run.records.values()) == [3, 5]


def test_an_engine_can_be_swept_against_a_built_in_backend(project, tiny, two_prompts):
    declare(project, "lambda prompts: [prompt.max_new_tokens for prompt in prompts]")
    run = project.run(model=tiny["causal"], **two_prompts, sweep={"backend": ["transformers", "mine"]})
    assert list(run.records) == ["transformers[chat]", "mine[chat]"]
    assert len({(record["subject"]["entry"], record["fingerprint"]) for record in run.records.values()}) == 1


def test_set_up_and_warm_up_are_not_counted(project):
    project.pytester.makeconftest("""
        import time
        from pytest_energybench import engine

        def burn(seconds):
            until = time.process_time() + seconds
            while time.process_time() < until:
                pass

        @engine
        def mine():
            burn(0.3)
            calls = []
            def generate(prompt):
                burn(0.02 + 0.01 * (prompt.max_new_tokens - 1) + (0 if calls else 0.3))
                calls.append(prompt.max_new_tokens)
                return prompt.max_new_tokens
            return generate
    """)
    metrics = project.run("--energybench-watts-per-core=10", n=5, max_new_tokens=5).record["metrics"]
    for name, joules in {"energy": 3.0, "prefill_energy": 1.0, "decode_energy_per_token": 0.1}.items():
        assert metrics[name]["value"] == pytest.approx(joules, rel=0.1)
        assert metrics[name]["low"] < joules < metrics[name]["high"]


def test_an_engine_that_ignores_a_prompts_length_gets_no_false_prefill(project):
    declare(project, "lambda prompt: config.max_new_tokens")
    record = project.run(n=2).record
    assert "prefill_energy" not in record["metrics"]
    assert "does not stop at" in str(record["notes"])


def test_the_gate_takes_its_limits_from_the_config_and_reports_changed_replies(project):
    declare(project, "lambda prompts: burn(config.options['s']) or [[config.options['token']] for _ in prompts]")
    small = {"n": 2, "max_new_tokens": 1, "split_phases": False}
    longer = "--energybench-max-time=0.3"
    project.run(longer, "--benchmark-save=base", **small, options={"s": 0.01, "token": 1})

    garbage = project.run(longer, "--benchmark-compare", **small, options={"s": 0.005, "token": 0})
    assert "replies" in str(garbage.record["verdict"])
    assert "replies" in garbage.output

    costly = {**small, "options": {"s": 0.03, "token": 1}}
    project.run(longer, "--benchmark-compare", **costly, fail={"energy_per_token": "20%"}).assert_refused("regressed")
    project.run(**costly, budget={"energy_per_token": "1 mJ"}).assert_refused("budget")
    project.run(**costly, budget={"energy_per_token": "1 kJ"}).result.assert_outcomes(passed=1)


@pytest.mark.parametrize(("compile_s", "passes"), [(0, 1), (0.5, 2)])
def test_a_long_pass_runs_once_unless_it_held_a_one_off(project, monkeypatch, compile_s, passes):
    clock = types.SimpleNamespace(now_s=0.0)
    monkeypatch.setattr("pytest_energybench.models.engines.user_engine.now_s", lambda: clock.now_s)
    monkeypatch.setitem(sys.modules, "scripted_clock", clock)
    project.pytester.makeconftest(f"""
        import sys, time
        from pytest_energybench import engine

        @engine
        def mine():
            clock, shapes = sys.modules["scripted_clock"], set()
            def generate(prompt):
                seconds = 0.05 + {compile_s} * (len(prompt) not in shapes)
                shapes.add(len(prompt))
                clock.now_s += seconds
                until = time.process_time() + seconds
                while time.process_time() < until:
                    pass
                print("asked", prompt)
                return 1
            return generate
    """)
    run = project.run("-s", **project.prompts("the longest", "other", "again", "of a length"), split_phases=False)
    assert run.record["metrics"]["energy_per_token"]["value"] == pytest.approx(0.5, rel=0.1)
    assert run.output.count("asked again") >= passes
    assert (run.output.count("asked again") == 1) == (passes == 1)
    assert passes == 1 or run.record["sampling"]["one_off_s"] > 0.25


@pytest.mark.parametrize(("changed", "side"), [({"input": 64}, "input"), ({"output": 2}, "output")])
def test_a_pass_with_other_counts_of_tokens_is_not_comparable(project, changed, side):
    reply = "{'input_tokens': config.options['input'], 'output_tokens': config.options['output']}"
    declare(project, f"lambda prompt: burn(0.002) or {reply}")
    small, counts = {"n": 2, "max_new_tokens": 4, "split_phases": False}, {"input": 600, "output": 4}
    assert project.run("--benchmark-save=main", **small, options=counts).record
    gate = ("--benchmark-compare", "--energybench-compare-fail=energy_per_token:900%")
    project.run(*gate, **small, options=counts | changed).assert_refused("not comparable", f"{side} tokens, and the")


def test_an_engine_that_refers_to_itself_is_freed_before_the_next_is_made(project):
    project.pytester.makeconftest("""
        import weakref
        from pytest_energybench import engine

        alive = weakref.WeakSet()

        class Model:
            def generate(self, prompts):
                return [sum(range(9999)) and prompt.max_new_tokens for prompt in prompts]

        @engine
        def holds_the_card(config):
            assert not alive
            alive.add(model := Model())
            model.itself = model
            return model
    """)
    project.run(n=2, sweep={"max_new_tokens": [4, 8]}).result.assert_outcomes(passed=2)
