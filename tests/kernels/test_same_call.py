"""`energybench.kernel` checks and measures the call that the user wrote, on copies or else on its own tensors."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.kernels import copies

BURN = """
    import time

    def burn(seconds):
        until = time.process_time() + seconds
        while time.process_time() < until:
            pass
"""
WATTS = 10


def joules(record):
    return record["metrics"]["energy"]["value"]


def test_copies_keep_what_a_kernel_may_go_by(repo):
    source = """
        class Tagged(torch.Tensor):
            pass

        def doubled(energybench, holds, *args, **more):
            def kernel(x, *others):
                assert holds(x, *others)
                return x * 2
            energybench.kernel(kernel, args, reference=lambda x, *_: x + x, **more)

        def test_attributes(energybench):
            x = torch.randn(64, 64)
            x.is_packed, x.scale = True, torch.rand(64)
            doubled(energybench, lambda given: given.is_packed and given.scale is x.scale, x)

        @pytest.mark.parametrize("mode", ["forward", "backward"])
        @pytest.mark.parametrize("kind", [Tagged, torch.nn.Parameter])
        def test_class(energybench, kind, mode):
            x = torch.randn(64, 64)
            x = x.as_subclass(kind).requires_grad_() if kind is Tagged else kind(x)
            doubled(energybench, lambda given: type(given) is kind, x, mode=mode)

        @pytest.mark.parametrize("offset", [1, 8, 32])
        def test_alignment(energybench, offset):
            x = torch.randn(4096).half()[offset:]
            doubled(energybench, lambda given: (given.data_ptr() - x.data_ptr()) % 512 == 0, x)

        def test_in_inference_mode(energybench):
            with torch.inference_mode():
                doubled(energybench, lambda x, at: True, torch.randn(64, 64), torch.arange(4))

        def test_neighbours(energybench):
            doubled(energybench, lambda q, k: k.data_ptr() == q.data_ptr() + q.nbytes, *torch.randn(2, 64, 64))

        def test_another_dtype_on_the_same_memory(energybench):
            x = torch.randn(64, 64)
            doubled(energybench, lambda x, bits: x.data_ptr() == bits.data_ptr(), x, x.view(torch.uint8))

        @pytest.mark.parametrize("mode", ["forward", "full"])
        def test_offsets_and_constants(energybench, mode):
            offsets, table = torch.tensor([0, 9, 64]), torch.randn(512, 64)
            args = torch.randn(64, 64, requires_grad=True), offsets, table
            doubled(energybench, lambda _, a, b: a is offsets and b is table, *args, constants="args[2]", mode=mode)
    """
    run = repo.tests(source).measure("--energybench-strict")
    run.assert_passed(13)
    for name in run.ids:
        assert run.record(name)["details"]["input_copies"] > 1, run.record(name)["notes"]


def test_arguments_that_share_memory_are_checked_and_returned_so(repo):
    source = """
        def rotate(out, x):
            first, second = x.chunk(2, -1)
            return out.copy_(torch.cat([-second, first], -1))

        def in_halves(out, x):
            out[:, :32] = -x[:, 32:]
            out[:, 32:] = x[:, :32]
            return out

        def spills(q, k):
            k.add_(1)
            return q.mul_(2)

        @pytest.mark.parametrize("function", [rotate, in_halves])
        def test_overlap(energybench, function):
            buffer = torch.randn(32, 192)
            right = rotate(torch.empty(32, 64), buffer[:, :64])
            args = buffer[:, :64], buffer[:, :64]
            assert torch.equal(energybench.kernel(function, args, None, lambda *a: rotate(*a), mutates="out"), right)

        def test_interleaved(energybench):
            energybench.kernel(spills, torch.randn(32, 128).chunk(2, -1), None, lambda q, k: q.mul_(2), mutates="q")
    """
    run = repo.tests(source).measure("--energybench-cache=warm")
    assert run.outcome("test_overlap[rotate]") == "passed"
    run.assert_failed("test_overlap[in_halves]", "wrong on its first call")
    run.assert_failed("test_interleaved", "changed its input 'k'")


def test_a_kernel_that_tells_copies_apart_is_measured_on_the_users_own_tensors(repo):
    source = """
    def product(energybench, slow_path, mode="forward"):
        x, weight = torch.randn(64, 64, requires_grad=mode != "forward"), torch.randn(64, 64)
        packed, before = {weight.data_ptr(): weight.T.contiguous()}, (x.clone(), weight.clone())

        def kernel(x, weight):
            return x @ (packed[weight.data_ptr()].T if weight.data_ptr() in packed else slow_path(weight))

        energybench.kernel(kernel, (x, weight), reference=torch.mm, mode=mode)
        assert torch.equal(x, before[0]) and torch.equal(weight, before[1])

    SLOW_PATHS = {
        "launches": lambda weight: weight.clone(),
        "time": lambda weight: burn(0.005) or weight,
        "output": lambda weight: weight.T,
        "error": lambda weight: {}[0],
    }

    @pytest.mark.parametrize("mode", ["forward", "full"])
    @pytest.mark.parametrize("differs", SLOW_PATHS)
    def test_it(energybench, differs, mode):
        product(energybench, SLOW_PATHS[differs], mode)

    def test_is_wrong_only_on_them(energybench):
        x = torch.randn(64, 64)
        energybench.kernel(lambda given: given * (3 if given is x else 2), (x,), reference=lambda x: x + x)

    def test_remembers_only_for_them(energybench):
        x = torch.randn(64, 64)
        answer = x * 2
        energybench.kernel(lambda given: answer.clone() if given is x else given * 2, (x,), reference=lambda x: x + x)
    """
    run = repo.tests(BURN + source).measure()
    causes = {"launches": "other launches for them: aten.clone", "time": "it takes", "output": "wrong", "error": "KeyE"}
    for differs, cause in causes.items():
        for mode in ("forward", "full"):
            name = f"test_it[{differs}-{mode}]"
            assert run.outcome(name) == "passed", run.text(name)
            record = run.record(name)
            assert (record["method"]["cache"], record["details"]["input_copies"]) == ("warm", 1)
            assert "your own tensors, with a warm cache" in record["notes"][0]
            assert cause in record["notes"][0]
            assert joules(record) < WATTS * 0.002
    run.assert_failed("test_is_wrong_only_on_them", "wrong on its first call")
    run.assert_failed("test_remembers_only_for_them", "keep an answer")


def test_a_kernel_that_is_wrong_only_once_gets_no_second_chance(repo):
    source = """
        import itertools
        def test_it(energybench):
            calls = itertools.count()
            energybench.kernel(lambda x: x * (2 if next(calls) else 3), [torch.randn(64)], reference=lambda x: x + x)
    """
    repo.tests(source).check().assert_failed("test_it", "wrong on its first call")


def test_random_kernels_are_not_taken_for_other_calls(repo):
    source = """
        import random
        DRAWS = {"torch": lambda x: x.softmax(-1).multinomial(1), "python": lambda x: x + random.random()}
        @pytest.mark.parametrize("draw", DRAWS)
        def test_it(energybench, draw):
            energybench.kernel(DRAWS[draw], (torch.randn(1, 4096),), check=lambda drawn: True)
    """
    run = repo.tests(source).measure()
    assert [run.record(name)["details"]["input_copies"] > 1 for name in run.ids] == [True, True]


def test_jagged_sparse_and_wrapped_tensors_are_copied_and_varied(repo):
    source = """
        from torch.testing._internal.two_tensor import TwoTensor

        def jagged(**more):
            rows = [torch.randn(length, 64) for length in (3, 70, 20)]
            return torch.nested.nested_tensor(rows, layout=torch.jagged, **more)

        INPUTS = {
            "jagged": (jagged, lambda x: x.sum(1)),
            "csr": (lambda: torch.randn(64, 64).relu().to_sparse_csr(), lambda x: x.to_dense()),
            "coo": (lambda: torch.randn(64, 64).relu().to_sparse(), lambda x: x * 2),
            "wrapped": (lambda: TwoTensor(torch.randn(64, 64), torch.randn(64, 64)), lambda x: x.a * x.b),
        }

        @pytest.mark.parametrize("kind", INPUTS)
        def test_right(energybench, kind):
            make, function = INPUTS[kind]
            energybench.kernel(lambda x: function(x), (make(),), reference=function)

        @pytest.mark.parametrize("mode", ["forward", "backward", "full"])
        def test_jagged_output(energybench, mode):
            x = jagged(requires_grad=True)
            energybench.kernel(lambda x: x * x.sigmoid(), (x,), reference=torch.nn.functional.silu, mode=mode)

        @pytest.mark.parametrize("kind", INPUTS)
        def test_stale(energybench, kind):
            (make, function), kept = INPUTS[kind], {}
            energybench.kernel(lambda x: kept.setdefault(0, function(x)).clone(), (make(),), reference=function)
    """
    run = repo.tests(source).measure("--energybench-strict")
    for name in run.ids:
        if "stale" in name:
            run.assert_failed(name, "keep an answer")
        else:
            assert run.outcome(name) == "passed", run.text(name)
            assert run.record(name)["details"]["input_copies"] > 1, (name, run.record(name)["notes"])


def test_a_tensor_that_cannot_be_copied_is_no_evidence_alone(repo):
    source = """
        def sparse():
            return torch.randn(64, 64).relu().to_sparse().requires_grad_()

        def test_alone(energybench):
            kept = {}
            energybench.kernel(
                lambda w: kept.setdefault(0, w.to_dense()).clone(), (sparse(),), reference=lambda w: w.to_dense()
            )

        def test_beside_another(energybench):
            args = (sparse(), torch.randn(64, 64))
            energybench.kernel(lambda w, x: w @ x, args, reference=lambda w, x: w.to_dense() @ x)
    """
    run = repo.tests(source).measure("--energybench-strict")
    run.assert_failed("test_alone", "w cannot be copied", "Pass it detached")
    assert run.outcome("test_beside_another") == "passed", run.text("test_beside_another")
    assert any("w cannot be copied" in note for note in run.record("test_beside_another")["notes"])


def test_a_reference_that_is_falsy_is_still_a_reference(repo):
    source = """
        def test_wrong(energybench):
            energybench.kernel(lambda x: x * 2, (torch.randn(64, 64),), reference=torch.nn.Sequential())

        def test_right(energybench):
            energybench.kernel(lambda x: x * 1, (torch.randn(64, 64),), reference=torch.nn.Sequential())
    """
    run = repo.tests(source).measure()
    assert (run.outcome("test_wrong"), run.outcome("test_right")) == ("failed", "passed")
    assert not run.record("test_right")["unchecked"]


def test_work_that_is_deferred_into_the_result_is_in_the_figure(repo):
    source = """
    import collections.abc, concurrent.futures, types
    from torch.utils._pytree import tree_map_only

    class Promise(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            args, kwargs = tree_map_only(Promise, lambda one: one.compute(), (args, kwargs or {}))
            return function(*args, **kwargs)

    class Dispatched(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.alias.default:
                return promised(torch.Tensor._make_wrapper_subclass(cls, args[0].shape), args[0].compute)
            return function(*tree_map_only(cls, lambda one: one.compute(), args), **kwargs or {})

    def promised(promise, compute):
        promise.compute = compute
        return promise

    class OnLookup(collections.abc.Mapping):
        def __init__(self, compute): self.compute = compute
        def __getitem__(self, key): return self.compute()
        def __iter__(self): return iter(["y"])
        def __len__(self): return 1

    pool = concurrent.futures.ThreadPoolExecutor(1)
    DEFERS = {
        "function": lambda work: promised(torch.empty(0).as_subclass(Promise), work),
        "dispatch": lambda work: promised(torch.Tensor._make_wrapper_subclass(Dispatched, (64, 64)), work),
        "in_an_object": lambda work: types.SimpleNamespace(y=[DEFERS["function"](work)]),
        "generator": lambda work: (work() for _ in [0]),
        "future": pool.submit,
        "mapping": OnLookup,
    }

    @pytest.mark.parametrize("how", DEFERS)
    def test_it(energybench, how):
        def deferring(x):
            return DEFERS[how](lambda: burn(0.003) or x * 2)
        energybench.kernel(deferring, (torch.randn(64, 64),), reference=lambda x: x + x)

    def test_only_later(energybench):
        calls = []
        def deferring(x):
            return calls.append(1) or (DEFERS["function"](lambda: x * 2) if len(calls) > 30 else x * 2)
        energybench.kernel(deferring, (torch.randn(64, 64),), reference=lambda x: x + x)
    """
    run = repo.tests(BURN + source).measure("--energybench-cache=warm")
    run.assert_failed("test_only_later", "defers work into its result")
    for name in run.ids[:-1]:
        assert run.outcome(name) == "passed", run.text(name)
        assert joules(run.record(name)) >= WATTS * 0.003


VIEWS = st.tuples(st.sampled_from([torch.uint8, torch.int16, torch.int64]), *[st.integers(1, 40)] * 3)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(VIEWS, min_size=1, max_size=4))
def test_a_write_through_a_copy_shows_wherever_it_would_in_the_originals(views):
    buffer = torch.randint(256, (2**14,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    originals = {
        str(at): buffer.view(dtype).as_strided((size,), (stride,), offset)
        for at, (dtype, offset, size, stride) in enumerate(views)
    }
    copied, before = copies.copied(originals), buffer.clone()
    copied["0"].add_(1)
    assert torch.equal(buffer, before)
    originals["0"].add_(1)
    for name, original in originals.items():
        assert torch.equal(copied[name], original)
        assert (copied[name].stride(), copied[name].data_ptr() % 512) == (original.stride(), original.data_ptr() % 512)
