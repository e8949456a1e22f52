"""mode="backward" and "full": gradients are checked, and the figure is of the pass that was asked for."""

import pytest
from kernel_files import RANDOM, entry, tensor

FUNCTIONS = """
    import time

    def burn(seconds):
        until = time.process_time() + seconds
        while time.process_time() < until:
            pass

    def square(backward, forward_s=0):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                burn(forward_s)
                ctx.save_for_backward(x.clone())
                return x * x

            @staticmethod
            def backward(ctx, dy):
                return backward(*ctx.saved_tensors, dy)
        return Square.apply

    def measure(energybench, function, mode="backward", rows=8, **more):
        x = torch.randn(rows, 64, requires_grad=True)
        energybench.kernel(function, (x,), reference=torch.square, mode=mode, **more)
        assert x.grad is None
"""


def test_the_forward_pass_is_no_part_of_a_backward_figure_even_if_it_must_run_again(repo):
    source = """
    BACKWARD = {
        "keeps": lambda x, dy: burn(0.002) or 2 * x * dy,
        "overwrites": lambda x, dy: burn(0.002) or x.data.mul_(2 * dy),
    }

    @pytest.mark.parametrize("mode", ["forward", "backward", "full"])
    @pytest.mark.parametrize("saved", BACKWARD)
    def test_it(energybench, saved, mode):
        measure(energybench, square(BACKWARD[saved], forward_s=0.008), mode)
    """
    run = repo.tests(FUNCTIONS + source).measure("--energybench-cache=warm", "--energybench-max-time=0.15")
    run.assert_passed(6)
    for saved in ("keeps", "overwrites"):
        for mode, cpu_s in (("forward", 0.008), ("backward", 0.002), ("full", 0.01)):
            record = run.record(f"test_it[{saved}-{mode}]")
            assert record["method"].get("mode", "forward") == mode
            assert 10 * cpu_s <= record["metrics"]["energy"]["value"] < 10 * (cpu_s + 0.002)
    assert "overwrites what it reads" in run.record("test_it[overwrites-backward]")["notes"][0]


def test_a_slow_forward_pass_is_not_run_for_thousands_of_copies(repo):
    source = """
    def test_it(energybench):
        measure(energybench, square(lambda x, dy: 2 * x * dy, forward_s=0.01))
    """
    record = repo.tests(FUNCTIONS + source).measure().record("test_it")
    assert record["details"]["input_copies"] <= 200  # which take 2 s
    assert "the cache may be warm: the kernel is slow" in record["notes"][0]


def test_an_in_place_kernel_and_inputs_that_ask_for_no_gradient_have_backward_passes(repo):
    source = """
        @pytest.mark.parametrize("mode", ["forward", "backward", "full"])
        def test_in_place(energybench, mode):
            hidden = torch.randn(64, 64, requires_grad=True) * 2
            energybench.kernel(lambda x: x.relu_(), (hidden,), reference=torch.relu, mutates="x", mode=mode)

        def test_plain(energybench):
            energybench.kernel(torch.square, (torch.randn(64, 64),), reference=lambda x: x * x, mode="backward")

        in_place = kernel("op", mode="backward", mutates="x")(lambda x: x.mul_(2))
    """
    repo.simple().tests(source).measure("--energybench-cache=warm", "test_kernels.py").assert_passed(6)


def test_wrong_gradients_fail(repo):
    source = """
    WRONG = {
        "halved": square(lambda x, dy: x * dy),
        "ignores_the_incoming_one": square(lambda x, dy: 2 * x),
        "none": square(lambda x, dy: None),
        "detached": lambda x: x.detach() ** 2,
    }

    @pytest.mark.parametrize("mode", ["backward", "full"])
    @pytest.mark.parametrize("name", WRONG)
    def test_it(energybench, name, mode):
        measure(energybench, WRONG[name], mode)
    """
    run = repo.tests(FUNCTIONS + source).check()
    for mode in ("backward", "full"):
        for name in ("halved", "ignores_the_incoming_one", "none"):
            run.assert_failed(f"test_it[{name}-{mode}]", "gradient of")
        run.assert_failed(f"test_it[detached-{mode}]", "has no backward pass")


def test_a_modules_parameters_are_checked_against_the_references_and_keep_no_gradient(repo):
    source = """
        class Scale(torch.nn.Module):
            def __init__(self, share=1):
                super().__init__()
                self.gain, self.share = torch.nn.Parameter(torch.linspace(1, 2, 64)), share

            def forward(self, x):
                return x * (self.share * self.gain + (1 - self.share) * self.gain.detach()), x.sum()

        @pytest.mark.parametrize("mode", ["backward", "full"])
        @pytest.mark.parametrize("share", [1, 0.5])
        def test_it(energybench, share, mode):
            ours, theirs = Scale(share), Scale()
            energybench.kernel(ours, (torch.randn(512, 64),), reference=theirs, mode=mode)
            assert ours.gain.grad is theirs.gain.grad is None
    """
    run = repo.tests(source).measure()
    for mode in ("backward", "full"):
        assert run.outcome(f"test_it[1-{mode}]") == "passed"
        run.assert_failed(f"test_it[0.5-{mode}]", "gradient of self.gain")


def test_a_declared_kernel_runs_in_each_mode_beside_the_reference(repo):
    source = """
        @kernel("op", mode="full")
        @kernel("op", mode="backward")
        @kernel("op")
        def product(x, w):
            return (w.T @ x.T).T

        @kernel("op", mode="backward")
        def frozen_weight(x, w):
            return x @ w.detach()

        @kernel("op", mode="backward", wrt="x")
        def meant_so(x, w):
            return x @ w.detach()
    """
    inputs = {"x": tensor("n", "d"), "w": tensor("d", "d")}
    run = repo.simple(source, entry(256, x=RANDOM, w=RANDOM), body="x @ w", inputs=inputs).measure()
    run.assert_failed("frozen_weight", "gradient of w", "wrt")
    assert list(run.outcomes.values()).count("passed") == 7
    flop = 2 * 256 * 64 * 64
    for name, products in (("product", 1), ("product_backward", 2), ("product_full", 3), ("meant_so", 1)):
        assert run.record(name)["details"]["units"]["flop"] == products * flop
    assert run.record("reference_backward")["fingerprint"] == run.record("product_backward")["fingerprint"]
    assert run.record("reference_backward")["fingerprint"] != run.record("meant_so")["fingerprint"]


def test_a_search_finds_a_shape_whose_gradient_is_wrong(repo):
    source = 'at_five = kernel("op", mode="backward")(lambda x: x + (x.detach() if len(x) >= 5 else x))'
    run = repo.simple(source).check("--energybench-search", "-k", "search")
    run.assert_failed("at_five[search]", "gradient of x", '"n": 5')


@pytest.mark.parametrize("mode", ["backward", "full"])
@pytest.mark.thorough
def test_torch_compile_has_finished_before_measuring(repo, mode):
    source = f"""
        def test_it(energybench):
            compiled = torch.compile(lambda x: x.sin().sin() * x, backend="aot_eager")
            torch._dynamo.utils.counters["frames"].clear()
            x = torch.randn(64, 64, requires_grad=True)
            energybench.kernel(compiled, (x,), reference=lambda x: x * x.sin().sin(), mode={mode!r})
            assert sum(torch._dynamo.utils.counters.pop("frames").values()) == 2  # one begun, and one finished
    """
    run = repo.tests(source).measure("--energybench-cache=warm")
    run.assert_passed(1)
