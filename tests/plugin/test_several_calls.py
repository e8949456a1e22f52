"""A test that measures several calls, a unittest.TestCase, and a whole training step."""

import pytest

QUICK = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.2")
GATE = ("--benchmark-compare", "--energybench-compare-fail=energy:40%")
BURN = """
import time, unittest, pytest

def burn(cost=1):
    until = time.thread_time() + 0.002 * cost
    while time.thread_time() < until:
        pass
"""
THREE_CALLS = """
@pytest.mark.parametrize("size", [{{"rows": 8}}])
def test_it(energybench, size):
    energybench.pedantic(burn, name="prefill")
    first = energybench.result
    energybench(burn, {second})
    {third}
"""
DECODE = "energybench.pedantic(burn, (3,), name='decode')"


@pytest.fixture
def run(pytester, scripted_clock):
    def run(source, *flags):
        pytester.makepyfile(test_calls=BURN + source)
        return pytester.runpytest(*flags)

    return run


def joules(records):
    return {name: round(record["metrics"]["energy"]["value"], 2) for name, record in records.items()}


def test_each_call_is_stored_under_a_name_and_the_first_under_the_tests(run, saved):
    source = THREE_CALLS.format(second=2, third=DECODE)
    run(source).assert_outcomes(passed=1)
    run(source, *QUICK, "--benchmark-autosave").assert_outcomes(passed=1)
    assert joules(saved()) == {"test_it[size0]": 0.02, "test_it[size0]#2": 0.04, "test_it[size0]#decode": 0.06}
    assert [record["call"] for record in saved().values()] == ["prefill", "2", "decode"]


def test_each_call_is_gated_on_its_own(run, saved):
    run(THREE_CALLS.format(second=2, third=DECODE), *QUICK, "--benchmark-save=main")
    dearer = THREE_CALLS.format(second=4, third=DECODE)
    result = run(dearer, *QUICK, *GATE, "--benchmark-autosave")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["REGRESSED *#2", "  energy +*", "*--energybench-accept='test_calls.py::test_it?size0?#2'*"]
    )
    assert [record["outcome"] for record in saved().values()] == ["passed", "failed", "passed"]
    run(dearer, *QUICK, *GATE, "--energybench-accept=test_calls.py::test_it[size0]#2").assert_outcomes(passed=1)
    renamed = run(dearer.replace("test_it", "test_moved"), *QUICK, *GATE)
    renamed.stdout.fnmatch_lines(["REGRESSED *test_moved*#2"])


def test_a_new_call_passes_and_a_lost_one_fails_until_it_is_accepted(run):
    two, three = (THREE_CALLS.format(second=2, third=third) for third in ("", DECODE))
    run(two, *QUICK, "--benchmark-autosave")
    run(three, *QUICK, *GATE, "--benchmark-autosave").assert_outcomes(passed=1)
    result = run(three.replace("decode", "renamed"), *QUICK, *GATE)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["FAILED *::test_it?size0?", "  its call 'decode' is in the baseline, but was not made*"]
    )
    assert run(two, *QUICK, *GATE, "--energybench-accept=*#decode", "--benchmark-autosave").ret == 0
    assert run(two, *QUICK, *GATE).ret == 0


def test_calls_of_a_test_that_was_left_out_or_stopped_early_have_not_vanished(run, saved):
    source = THREE_CALLS.format(second=2, third=DECODE) + "def test_other(energybench): energybench(burn)"
    run(source, *QUICK, "--benchmark-autosave")
    assert run(source, *QUICK, *GATE, "--energybench-strict", "-k", "other").ret == 0
    run(source.replace(DECODE, "assert False"), *QUICK, *GATE, "--benchmark-autosave").assert_outcomes(
        passed=1, failed=1
    )
    assert saved.runs()[-1]["energybench"]["vanished"] == []


def test_a_call_that_raises_is_not_counted_and_windows_are_one_call(run, saved):
    source = """
def test_it(energybench, energy_meter):
    with pytest.raises(ZeroDivisionError):
        energybench(lambda: 1 / 0)
    energybench(burn)
    for _ in range(2):
        with energy_meter.window():
            burn(100)
"""
    run(source, *QUICK, "--benchmark-autosave").assert_outcomes(passed=1)
    assert joules(saved()) == {"test_it": 0.02, "test_it#2": pytest.approx(4, rel=0.05)}


def test_a_test_cases_methods_are_measured_and_gated(run, saved):
    source = """
@pytest.mark.usefixtures("energybench")
class TestKernels(unittest.TestCase):
    def setUp(self):
        self.cost = {}

    def test_it(self):
        self.energybench(burn, self.cost)

    def test_fails_after_measuring(self):
        self.energybench(burn)
        self.assertEqual(1, 2)

    def test_misuse(self):
        self.energybench.pedantic(burn, cycle=0)

    def test_skips(self):
        self.skipTest("not here")
"""
    result = run(source.format(1), *QUICK, "--benchmark-autosave")
    result.assert_outcomes(passed=1, failed=2, skipped=1)
    result.stdout.fnmatch_lines(["*TestKernels.test_misuse*", "cycle is 0. Give*"], consecutive=True)
    assert {name: one["outcome"] for name, one in saved().items()} == {
        "test_it": "passed",
        "test_fails_after_measuring": "failed",
    }
    result = run(source.format(2), *QUICK, *GATE, "-k", "test_it")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["REGRESSED *", "  energy +*"])
    run(source.format(1), "-k", "test_it").assert_outcomes(passed=1)


def test_a_training_step_has_its_three_parts_in_the_figure(run, saved):
    source = """
import torch

def test_step(energybench):
    model, x = torch.nn.Linear(4, 1), torch.randn(8, 4)
    optimizer, before = torch.optim.AdamW(model.parameters()), model.weight.clone()
    model.register_forward_hook(lambda *_: burn(5))
    model.weight.register_hook(lambda _: burn(10))
    optimizer.register_step_post_hook(lambda *_: burn(20))

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    energybench.pedantic(step, units={"sample": len(x)})
    assert not torch.equal(model.weight, before)
"""
    run(source, *QUICK, "--energybench-max-time=1", "--benchmark-autosave").assert_outcomes(passed=1)
    assert 0.7 / 8 <= saved()["test_step"]["metrics"]["energy_per_sample"]["value"] < 0.8 / 8
