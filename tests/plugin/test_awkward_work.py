"""Lazy results, tracers and patched clocks, which would each give a false figure or none."""

import sys

import pytest

QUICK = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.1", "--benchmark-autosave")
PRELUDE = """
import asyncio, concurrent.futures, itertools, sys, time, pytest

def burn(_=None):
    until = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) + 0.002
    while time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) < until:
        pass
    return 1

def generator():
    yield burn()
    yield burn()

async def coroutine():
    await asyncio.sleep(0)
    return [burn(), burn()]

async def async_generator():
    yield burn()
    yield burn()

async def coroutine_of_a_generator():
    return generator()

def iterator():
    return map(burn, range(2))
"""


@pytest.fixture
def run(pytester):
    def run(source, *flags, new_process=False):
        pytester.makepyfile(test_it=PRELUDE + source)
        return (pytester.runpytest_subprocess if new_process else pytester.runpytest)(*flags)

    return run


def test_lazy_results_are_run_to_their_end_whether_measured_or_not(run, saved):
    source = """
@pytest.mark.parametrize("work", [generator, coroutine, async_generator, coroutine_of_a_generator, iterator])
def test_it(energybench, work):
    assert list(energybench.pedantic(work, units={"token": len})) == [1, 1]
"""
    run(source).assert_outcomes(passed=5)
    run(source, *QUICK).assert_outcomes(passed=5)
    assert [one["metrics"]["energy_per_token"]["value"] for one in saved().values()] == pytest.approx([0.02] * 5, 0.25)


def test_what_cannot_be_run_to_its_end_is_refused(run):
    source = """
def test_endless(energybench):
    energybench(itertools.count)

def test_inside_an_event_loop(energybench):
    async def main():
        energybench(coroutine)
    asyncio.run(main())

def test_bad_cycle(energybench):
    energybench.pedantic(burn, cycle=0)
"""
    result = run(source, *QUICK)
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["*had not ended after * items and * s.*", "*running event loop*", "cycle is 0. Give*"])


@pytest.mark.parametrize("kind", ["trace", "profile"])
def test_a_tracer_is_paused_after_the_warm_up_and_then_resumed(run, kind):
    source = f"""
def test_it(energybench):
    seen, tracer = [], lambda *_: None
    sys.set{kind}(tracer)
    try:
        energybench(lambda: (seen.append(sys.get{kind}()), burn()))
        assert sys.get{kind}() is tracer
    finally:
        sys.set{kind}(None)
    assert (seen[0], set(seen[1:])) == (tracer, {{None}})
"""
    run(source, *QUICK).assert_outcomes(passed=1)


def test_coverage_still_sees_the_work_and_the_lines_after_it(pytester):
    pytest.importorskip("coverage")
    source = """
        import sys
        def test_it(energybench):
            def work():
                return sum(range(1000)), sys.gettrace()
            assert energybench(work)[1] is None
            assert energybench.result
    """
    pytester.makepyfile(test_it=source)
    coverage = (sys.executable, "-m", "coverage")
    assert pytester.run(*coverage, "run", "--include=test_it.py", "-m", "pytest", *QUICK).ret == 0
    assert pytester.run(*coverage, "report", "--fail-under=100").ret == 0


@pytest.mark.timeout(60)
def test_a_frozen_or_patched_clock_changes_nothing(run, saved):
    pytest.importorskip("freezegun")
    source = """
import freezegun

def test_frozen(energybench):
    with freezegun.freeze_time("2020-01-01"):
        energybench(burn)

def test_patched(energybench, monkeypatch):
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time"):
        monkeypatch.setattr(time, name, lambda: 0.0)
    energybench(burn)
    monkeypatch.undo()
"""
    run(source, *QUICK, new_process=True).assert_outcomes(passed=2)
    assert [one["metrics"]["energy"]["value"] for one in saved().values()] == pytest.approx([0.02] * 2, rel=0.2)


def test_a_fixture_says_that_it_does_not_heed_the_kernels_options(run, saved):
    run("def test_it(energybench): energybench(burn)", *QUICK, "--energybench-launch=graph")
    assert "only kernels heed --energybench-launch," in str(saved()["test_it"]["notes"])
