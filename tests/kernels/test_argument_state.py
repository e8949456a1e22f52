"""What a kernel changes in its arguments, such as a KV cache, is put back or named in an error."""

import pytest


def test_what_a_call_changes_in_an_argument_is_put_back(repo):
    source = """
        import dataclasses, numpy

        class Layers:
            def __init__(self):
                self.layers = [Slotted()]

            def __call__(self):
                pass

        class Slotted:
            __slots__ = ("keys",)
            def __init__(self):
                self.keys = torch.randn(8, 64)

        class Static:
            def __init__(self):
                self.keys, self.length = torch.zeros(16, 64), torch.tensor(8)

        @dataclasses.dataclass
        class Counted:
            keys: torch.Tensor
            length: int = 8

        def grow(cache, x):
            cache.layers[0].keys = torch.cat([cache.layers[0].keys, x[:1]])
            return len(cache.layers[0].keys)

        def write(cache, x):
            cache.keys[int(cache.length)] = x[0]
            cache.length += 1
            return int(cache.length)

        STATES = {
            "nested": (Layers, grow),
            "list": (lambda: list(torch.randn(8, 64)), lambda cache, x: cache.append(x[0]) or len(cache)),
            "queue": (lambda: list(range(10)), lambda cache, x: cache.pop()),
            "static": (Static, write),
            "dataclass": (lambda: Counted(torch.zeros(16, 64)), write),
            "array": (lambda: numpy.full(2**16, 8), lambda cache, x: int(numpy.add(cache, 1, out=cache)[0])),
        }

        @pytest.mark.parametrize("is_checked", [False, True])
        @pytest.mark.parametrize("kind", STATES)
        def test_it(energybench, kind, is_checked):
            make, advance = STATES[kind]
            def step(x, cache):
                assert advance(cache, x) == 9
                return x * 2
            reference = (lambda *args: step(*args)) if is_checked else step
            mutates = "cache" if kind == "dataclass" else ()
            energybench.kernel(step, (torch.randn(64, 64), make()), reference=reference, mutates=mutates)

        def test_a_generator_of_random_numbers(energybench):
            def noisy(x, generator):
                return x + torch.randn(x.shape, generator=generator)
            energybench.kernel(noisy, (torch.randn(64, 64), torch.Generator()), reference=lambda *args: noisy(*args))

        def test_a_cache_that_is_only_filled_stays(energybench):
            made = []
            def planned(x, plans):
                return x * (plans.get(len(x)) or made.append(1) or plans.setdefault(len(x), 2))
            energybench.kernel(planned, (torch.randn(64, 64), {}), reference=lambda x, plans: x + x)
            assert len(made) < 20 < energybench.result.sampling.calls
    """
    run = repo.tests(source).measure()
    run.assert_passed(14)
    assert "a call changes cache, which is put back" in str(run.record("test_it[nested-True]")["notes"])


def test_state_that_cannot_be_put_back_is_named(repo):
    source = """
        import itertools

        def test_iterator(energybench):
            energybench.kernel(lambda x, batches: x + next(batches), (torch.randn(64), itertools.count()))

        def test_late(energybench):
            calls = itertools.count()
            def step(x, state):
                state["flushes"] += next(calls) > 50
                return x * 2
            energybench.kernel(step, (torch.randn(64), {"flushes": 0}))

        def test_out_of_reach(energybench):
            kept = [torch.randn(8, 64)]
            def step(x):
                kept[0] = torch.cat([kept[0], x])
                return kept[0].sum(0)
            energybench.kernel(step, (torch.randn(1, 64),), reference=step)

        def test_jax(energybench):
            array = type("ArrayImpl", (), {"__module__": "jaxlib._jax", "__dlpack__": None})()
            energybench.kernel(lambda x: x, (array,))
    """
    run = repo.tests(source).measure("--energybench-cache=warm")
    run.assert_failed("test_iterator", "'batches' is an iterator")
    run.assert_failed("test_late", "its argument 'state' changed while it was measured")
    run.assert_failed("test_out_of_reach", "larger tensors in each call", "Pass that state as an argument")
    run.assert_failed("test_jax", "'x' is an array of JAX", "Use the plain fixture")


@pytest.mark.thorough
def test_a_decode_step_of_a_real_model_keeps_its_kv_cache(repo):
    pytest.importorskip("transformers")
    source = """
        import copy, transformers

        def test_it(energybench):
            sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_attention_heads=2)
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
            model.eval().requires_grad_(False)
            cache = model(torch.randint(64, (4, 8))).past_key_values

            def step_of(model):
                def step(token, cache):
                    assert cache.get_seq_length() == 8
                    return model(token, past_key_values=cache).logits
                return step

            args = torch.randint(64, (4, 1)), cache
            energybench.kernel(step_of(model), args, reference=step_of(copy.deepcopy(model)))
            assert cache.get_seq_length() == 9
    """
    repo.tests(source).measure("--energybench-strict").assert_passed(1)
