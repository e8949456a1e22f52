"""`energybench.kernel`: the collected kernels' checks and measuring, for a call that is written in Python."""

import sys

import psutil
import pytest

from pytest_energybench.system.garbage import collector_paused

RIGHT = """
    import collections, dataclasses, types
    Pair = collections.namedtuple("Pair", "low high")

    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor
        scale: float

    def test_returns_the_plain_result(energybench):
        x = torch.randn(64, 64, device=energybench.device)
        assert torch.equal(energybench.kernel(lambda x: x + x, args=(x,), reference=lambda x: 2 * x), 2 * x)

    def test_nested(energybench):
        def fused(batch, more, *, bias):
            y = batch.x * batch.scale + more["terms"][0] + bias
            return {"y": y, "ends": Pair(y.min(), [y.max().item(), None]), "label": "done"}
        args = (Batch(torch.randn(64, 64), 2.0), {"terms": [torch.randn(64)]})
        energybench.kernel(fused, args, {"bias": torch.randn(64)}, lambda *a, **k: fused(*a, **k))

    def test_strides(energybench):
        x = torch.randn(128, 128)[::2, 1:65].T
        def needs_strides(given):
            assert given.stride() == x.stride()
            return given.sum(0)
        energybench.kernel(needs_strides, (x,), reference=lambda x: x.contiguous().sum(0))

    def test_one_tensor_twice(energybench):
        x = torch.randn(64, 64)
        energybench.kernel(lambda a, b: a * 2 if a is b else None, (x, x), reference=torch.add)

    def test_module(energybench):
        ours, theirs = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64)) for _ in range(2))
        theirs.load_state_dict(ours.state_dict())
        address = ours[0].weight.data_ptr()
        energybench.kernel(ours, (torch.randn(64, 64),), reference=theirs)
        assert ours[0].weight.data_ptr() == address
        assert (ours[1].num_batches_tracked, theirs[1].num_batches_tracked) == (1, 0)

    def test_in_place(energybench):
        x = torch.ones(64, 64)
        energybench.kernel(lambda x: x.mul_(2), (x,), reference=lambda x: x * 2, mutates="x", restore=True)
        assert x.eq(2).all()

    def test_into_a_buffer(energybench):
        args = torch.randn(64, 64), torch.full((64, 64), 1e30)
        energybench.kernel(lambda x, out: torch.add(x, x, out=out), args, reference=lambda x, out: out.copy_(2 * x))

    def test_indices(energybench):
        table, rows = torch.randn(50, 64), torch.randint(50, (64,))
        energybench.kernel(torch.nn.functional.embedding, (rows, table), reference=lambda rows, table: table[rows])

    def test_factory(energybench):
        def prepare(x, weight):
            packed = weight.T.contiguous()
            return lambda x: x @ packed.T
        args = torch.randn(64, 64), torch.randn(64, 64)
        energybench.kernel(prepare, args, reference=torch.mm, factory=True, constants="weight")
"""

WRONG = {
    "values": ("lambda x: x * 2.1", "wrong on its first call"),
    "cached": ("lambda x, seen={}: seen.setdefault(x.data_ptr(), x * 2).clone()", "Does it keep an answer"),
    "changes_its_input": ("lambda x: x.mul_(2)", "declare mutates=['x']"),
    "structure": ("lambda x: (x * 2, x)", "it returns output[0], output[1], and the reference output"),
    "nothing": ("lambda x: None", "it returns nothing"),
    "dtype": ("lambda x: (x * 2).double()", "the dtype float64"),
    "late": ("lambda x, calls=itertools.count(): x * (2 if next(calls) < 2 else 3)", "called again"),
    "its_result": ("torch.ones(1)", "the kernel is a Tensor. Pass the function itself"),
}


def test_any_call_is_checked_and_measured_as_a_kernel(repo):
    run = repo.tests(RIGHT).measure()
    run.assert_passed(9)
    for name in run.ids:
        record = run.record(name)
        assert (record["subject"]["kind"], record["details"]["correctness"]) == ("kernel", "checked")
        assert record["warnings"] == []
    assert run.record("test_module")["method"]["launch"] == "loop"
    assert run.record("test_module")["details"]["input_copies"] > 1
    assert run.record("test_in_place")["method"]["cache"] == "warm"


def test_a_wrong_kernel_fails_even_with_the_plugin_off(repo):
    tests = (
        f"def test_{name}(energybench): energybench.kernel({code}, (torch.randn(8, 64),), reference=lambda x: x + x)"
        for name, (code, _) in WRONG.items()
    )
    repo.tests("\n".join(["import itertools", *tests]))
    reports = repo.pytester.inline_run().getfailures()
    said = {report.head_line.removeprefix("test_"): report.longreprtext for report in reports}
    assert said.keys() == WRONG.keys()
    for name, (_, words) in WRONG.items():
        assert words in said[name]


def test_a_slip_is_named_with_no_traceback(repo):
    source = """
        def test_weights(energybench):
            energybench.kernel(torch.nn.Linear(8, 8), [torch.randn(4, 8)], reference=torch.nn.Linear(8, 8))
        def test_mode(energybench): energybench.kernel(torch.relu, [torch.randn(4)], mode="bwd")
    """
    run = repo.tests(source).check()
    run.assert_failed("test_weights", "the reference's self.bias, self.weight. Give both the same weights")
    assert run.text("test_mode") == """energybench.kernel: mode must be "forward", "backward" or "full", not 'bwd'."""


def test_with_no_reference_it_is_measured_with_a_warning(repo):
    run = repo.tests("def test_it(energybench): energybench.kernel(torch.relu, (torch.randn(256, 256),))").measure()
    assert "correctness was not checked" in run.record("test_it")["warnings"][0]


def test_flop_and_bytes_are_counted_from_the_reference_unless_given(repo):
    source = """
        @pytest.mark.parametrize("units", [None, {"flop": 1000}], ids=["counted", "given"])
        def test_it(energybench, units):
            a, b = torch.randn(64, 128), torch.randn(128, 256)
            energybench.kernel(lambda a, b: (b.T @ a.T).T, (a, b), reference=torch.mm, units=units)
    """
    run = repo.tests(source).measure()
    moved = 4 * (64 * 128 + 128 * 256 + 64 * 256)
    for name, flop in (("test_it[counted]", 2 * 64 * 128 * 256), ("test_it[given]", 1000)):
        joules = {metric: figure["value"] for metric, figure in run.record(name)["metrics"].items()}
        assert joules["energy_per_flop"] == pytest.approx(joules["energy"] / flop)
        assert joules["energy_per_byte"] == pytest.approx(joules["energy"] / moved)


def test_random_inputs_compare_with_a_baseline_and_other_shapes_do_not(repo, monkeypatch):
    source = """
        import os
        def test_it(energybench):
            energybench.kernel(torch.relu, (torch.randn(int(os.environ["ROWS"]), 256),), reference=lambda x: x.clamp(0))
    """
    monkeypatch.setenv("ROWS", "256")
    repo.tests(source).measure("--benchmark-save=main").assert_passed(1)
    gate = ("--benchmark-compare", "--energybench-compare-fail=energy:900%")
    repo.measure(*gate).assert_passed(1)
    monkeypatch.setenv("ROWS", "128")
    repo.measure(*gate).assert_failed("test_it", "not comparable")


@pytest.mark.parametrize("reference", ["torch.ger", "torch.outer", None])
def test_a_call_whose_outputs_would_not_fit_is_skipped(repo, monkeypatch, reference):
    monkeypatch.setattr("pytest_energybench.system.device.available_bytes", lambda _: 2**20)
    source = f"def test_it(energybench): energybench.kernel(torch.outer, [torch.ones(512)] * 2, reference={reference})"
    repo.tests(source).check().assert_failed("test_it", "outer would not fit in memory", outcome="skipped")


def test_a_skipped_calls_tensors_are_freed_before_the_next_test(repo, monkeypatch):
    monkeypatch.setattr("pytest_energybench.system.device.available_bytes", lambda _: 2**20)
    source = """
        import weakref
        seen = []
        def test_skips(energybench):
            seen.append(weakref.ref(x := torch.ones(512)))
            energybench.kernel(torch.outer, (x, x), reference=torch.ger)
        def test_next(): assert seen[0]() is None
    """
    with collector_paused():
        assert list(repo.tests(source).check().outcomes.values()) == ["skipped", "passed"]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_memory_that_the_host_lacks_is_refused_and_only_the_references_need_is_a_skip(repo, monkeypatch):
    little = psutil.virtual_memory()._replace(available=2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    source = """
        def greedy(x): return [torch.empty(2**28) for _ in range(8)] and x * 2  # 8 GiB, never touched
        def test_reference(energybench): energybench.kernel(lambda x: x + x, [torch.ones(4)], reference=greedy)
        def test_kernel(energybench): energybench.kernel(greedy, [torch.ones(4)], reference=lambda x: x + x)
        declared = kernel("op")(lambda x: greedy(x))
        def test_afterwards(): greedy(1)
    """
    run = repo.simple().tests(source).check()
    run.assert_failed("test_reference", "the reference would not fit in memory", outcome="skipped")
    run.assert_failed("test_kernel", "can't allocate memory")
    run.assert_failed("declared", "ran out of memory")
    assert run.outcome("test_afterwards") == "passed"
