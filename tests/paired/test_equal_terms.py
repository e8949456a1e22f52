"""Nothing but the code differs between the sides."""

import contextlib
import itertools
import resource
import sys

import pytest

from pytest_energybench.measure import stack
from pytest_energybench.paired.autotuning import Autotuners

pytestmark = pytest.mark.thorough
ON_THE_GPUS = ("--energybench-compare-fail=energy:5%", "--energybench-max-time=2")


def share(project, name="test_it"):
    return project.verdicts()[name]["changes"]["energy"]["share"]


def descend(depth, then=int):
    return descend(depth - 1, then) + 1 if depth else then()


def test_no_depth_of_the_stack_makes_the_work_take_page_faults():
    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(200):
            descend(20)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert max(descend(depth, lambda: stack.call_in_a_new_chunk(faults)) - depth for depth in range(0, 300, 10)) < 20


@pytest.mark.parametrize("flags", [(), ("-n1",)], ids=["alone", "xdist"])
def test_both_sides_call_the_work_from_one_depth(project, flags):
    project.work(1)
    source = "def test_it(energybench): energybench(lambda: work.burn(2e-5 * len(list(traceback.walk_stack(None)))))"
    project.tests(source, imports="traceback, work")
    project.commit()
    project.run(*flags, new_process=bool(flags)).assert_outcomes(passed=1)
    assert share(project) == pytest.approx(0, abs=0.06)
    assert "new processes" not in str(project.records()["test_it"]["notes"])


def test_what_a_process_holds_from_before_is_not_in_the_cost_of_collecting_garbage(project):
    project.work(1)
    project.tests(
        """
        def test_plain(): work.kept = [[] for _ in range(2_000_000)]

        def test_it(energybench): energybench(lambda: (work.burn(), gc.collect()))
    """,
        imports="gc, work",
    )
    project.commit()
    project.run(new_process=True).assert_outcomes(passed=2)
    assert share(project) == pytest.approx(0, abs=0.1)
    assert "new processes" not in str(project.records()["test_it"]["notes"])


def test_a_rise_that_is_only_this_processs_does_not_fail(project):
    project.work(1)
    project.tests("""
        def test_plain(): work.COST = 2  # as a cache that it fills, or a tracer that it leaves on, would

        def test_it(energybench): energybench(work.burn)
    """)
    project.commit()
    project.run().assert_outcomes(passed=2)
    assert share(project) == pytest.approx(0, abs=0.05)
    assert "two new processes took them again" in str(project.records()["test_it"]["notes"])


PREFETCHING = """
def test_it(energybench):
    batches, done, data = queue.Queue(200), threading.Event(), bytes(2**19 * work.COST)
    def prefetch():
        while not done.is_set():
            batches.put(hashlib.sha256(data))
    threading.Thread(target=prefetch, daemon=True).start()
    energybench(lambda: batches.get())
    done.set()
"""


def test_work_that_a_thread_does_between_the_turns_is_charged_to_its_side(project):
    project.work(1)
    project.tests(PREFETCHING, imports="hashlib, queue, threading, work")
    project.commit()
    project.work(2)
    project.run("--energybench-max-time=1", new_process=True).assert_outcomes(failed=1)
    assert share(project) == pytest.approx(1, abs=0.4)
    assert "each was stopped outside its own" in str(project.records()["test_it"]["notes"])


@pytest.mark.rig
@pytest.mark.parametrize(("costs", "truth"), [((1, 2), 0.9), ((2, 1), -0.47)], ids=["added", "removed"])
def test_a_thread_that_keeps_the_gpu_busy_is_charged_to_its_side(project, gpus, costs, truth):
    gpus("h100-sxm")
    project.work(costs[0])
    project.tests(
        """
        def test_it(energybench):
            gpu, done = rig.Gpu(), threading.Event()
            def keep_warm():
                while work.COST == 2 and not done.wait(0.004):
                    gpu.launch(300, 0.002)
            threading.Thread(target=keep_warm, daemon=True).start()
            energybench.pedantic(lambda: (gpu.launch(300, 0.002), gpu.synchronize()), sync=gpu.synchronize)
            done.set()
    """,
        imports="rig, threading, work",
    )
    project.commit()
    project.work(costs[1])
    project.run("--energybench-gpus=0", meter=ON_THE_GPUS, new_process=True)
    assert 1 + share(project) == pytest.approx(1 + truth, rel=0.15)


@pytest.mark.rig
@pytest.mark.parametrize(("costs", "truth"), [((1, 2), 1), ((2, 1), -0.5)], ids=["more", "fewer"])
def test_each_side_is_metered_on_the_gpus_that_it_uses(project, gpus, costs, truth):
    gpus("h100-sxm", "h100-sxm")
    project.work(costs[0])
    project.tests(
        """
        def test_it(energybench):
            gpus = [rig.Gpu(index) for index in range(work.COST)]
            wait = lambda: [gpu.synchronize() for gpu in gpus]
            energybench.pedantic(lambda: [gpu.launch(300, 0.004) for gpu in gpus], sync=wait)
    """,
        imports="rig, work",
    )
    project.commit()
    project.work(costs[1])
    project.run(meter=ON_THE_GPUS, new_process=True)
    assert 1 + share(project) == pytest.approx(1 + truth, rel=0.06)


ENGINE = """
import fcntl, os, rig, work
from pytest_energybench import engine

def log(word):
    print(word, work.COST, file=open(os.environ["LOG"], "a"), flush=True)

@pytest.fixture(scope="session")
def server():
    with open(os.environ["LOG"]) as memory:
        try:
            fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            log("start")
        except OSError:
            log("squeezed")
        yield rig.Gpu()

@engine
def served(config, server):
    def generate(prompts):
        if any(one.max_new_tokens != 7 for one in prompts):
            log("probe")
        server.launch(300, 0.05 * work.COST)
        server.synchronize()
        return [{"text": "a fine reply of some words", "output_tokens": one.max_new_tokens} for one in prompts]
    return generate
"""


@pytest.mark.rig
@pytest.mark.parametrize("both_fit", [False, True])
def test_two_servers_are_held_at_once_only_if_the_user_says_that_they_fit(project, gpus, monkeypatch, both_fit):
    gpus("h100-sxm")
    monkeypatch.setenv("LOG", str(log := project.write("../log", "")))
    project.work(1)
    project.write("conftest.py", f"import pytest\n{ENGINE}")
    config = "dataset: {synthetic: {n: 2, input_len: 4, output_len: 7}}\nsplit_phases: false"
    project.write("chat.energy.yaml", config)
    project.commit()
    project.work(2)
    flags = ["--energybench-gpus=0", *(["--energybench-against-both-fit"] if both_fit else [])]
    project.run(*flags, meter=ON_THE_GPUS, new_process=True).assert_outcomes(failed=1)
    (verdict,) = project.verdicts().values()
    assert verdict["changes"]["energy"]["share"] == pytest.approx(1, abs=0.1)
    assert verdict["pairing"]["turns"] == ("blocks" if both_fit else "runs")
    if not both_fit:
        events = [line for line, _ in itertools.groupby(log.read_text().splitlines())]
        assert events == ["start 2", "probe 2", "start 1", "probe 1", "start 2"]
        assert log.read_text().count("probe 1") == log.read_text().count("probe 2")


def test_inductors_choices_reach_the_other_sides_cache(monkeypatch, tmp_path):
    (chosen := tmp_path / "change/ab/hash.best_config").parent.mkdir(parents=True)
    chosen.write_text('{"XBLOCK": 256}')
    chosen.with_name("kernel.py").touch()
    monkeypatch.setitem(sys.modules, "torch._inductor.runtime.triton_heuristics", None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "change"))
    with contextlib.closing(Autotuners()) as leader:
        choices = leader.choices()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "base"))
    Autotuners().adopt(choices._replace(triton={}))
    assert {path.name: path.read_text() for path in tmp_path.glob("base/ab/*")} == {chosen.name: chosen.read_text()}


def test_a_card_that_takes_one_process_fails_the_gate_with_that_cause(project, monkeypatch):
    monkeypatch.setenv("CONTEXT", str(project.path.parent / "context"))
    project.work(1)
    project.tests("""
        def test_it(energybench):
            if os.path.exists(os.environ["CONTEXT"]):
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
            os.mkdir(os.environ["CONTEXT"])
            energybench(work.burn)
    """)
    project.commit()
    project.run().assert_outcomes(failed=1)
    reason = project.verdicts()["test_it"]["reason"]
    assert "exclusive compute mode" in reason
    assert "accept" not in reason
