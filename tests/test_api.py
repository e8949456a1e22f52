"""`measure_energy`, from a script."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import time

import pytest
from on_the_rig import JOULES

from pytest_energybench import measure_energy
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.meters.lock import CPU, SensorLocks

QUICK = {"meter": "estimate", "max_time": 0.1}
PRELUDE = "import json, sys\nfrom pytest_energybench import measure_energy\n"


def script(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def output_of(source):
    done = subprocess.run(script(source), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def burn(cpu_s=0.002):
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:
        pass
    return [0] * 4


def test_it_loads_neither_pytest_nor_torch_and_prints_its_record():
    output = output_of("""
        print(measure_energy(sum, [range(1000)], units={"item": 1000}, meter="estimate", max_time=0.05))
        assert not {"pytest", "_pytest", "torch"} & set(sys.modules)
    """)
    figures = ["energy *J  (95%: *J to *J, estimated)", "time *s  (95%: *s to *s)", "energy_per_item *J  (95%: *"]
    pytest.LineMatcher(output.splitlines()).fnmatch_lines([*figures, "Meter: estimate (*) on *"])


def test_it_gives_the_record_that_the_fixture_stores(pytester, saved):
    record = measure_energy(burn, units={"token": len}, watts_per_core="20 W", **QUICK)
    assert record.metrics["energy_per_token"].value == pytest.approx(20 * 0.002 / 4, rel=0.2)

    pytester.makepyfile("def test_it(energybench): energybench.pedantic(list, units={'token': 4})")
    flags = ("--energybench-meter=estimate", "--energybench-max-time=0.05", "--benchmark-autosave")
    pytester.runpytest("--energybench", *flags)
    stored = saved()["test_it"]
    assert (set(record.to_json()), set(record.metrics)) == (set(stored), set(stored["metrics"]))
    assert record.fingerprint == stored["fingerprint"]


def test_it_waits_for_the_sensors_lock():
    locks = SensorLocks(on_wait=print)
    locks.hold([CPU])
    source = "measure_energy(lambda: print('called', flush=True) or sys.exit(), meter='estimate')"
    with subprocess.Popen(script(source), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as waiting:
        try:
            assert f"waiting for CPU, which process {os.getpid()} is measuring" in waiting.stdout.readline()
        finally:
            locks.release()
        assert waiting.stdout.read() == "called\n"


def test_an_error_of_the_work_comes_through_and_frees_the_sensor():
    with pytest.raises(ZeroDivisionError):
        measure_energy(lambda: 1 / 0, **QUICK)
    assert output_of("measure_energy(list, meter='estimate', max_time=0.05)") == ""


def test_threads_take_turns():
    callers = []

    def measure(name):
        measure_energy(lambda: (callers.append(name), burn()), **QUICK)

    threads = [threading.Thread(target=measure, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(callers) == {"a", "b"}
    assert callers in (sorted(callers), sorted(callers, reverse=True))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ([1], {}, "given a list, which cannot be called"),
        (lambda: measure_energy(list), QUICK, "called by the work that it measures"),
        (list, {"meter": "estmate"}, "meter=: unknown meter 'estmate'. Did you mean 'estimate'"),
        (list, {"meter": "estimate", "gpus": 0}, "gpus= names GPUs"),
        (list, {"max_time": -1}, "max_time=: .*not a positive amount"),
        (list, {"precision": "tight"}, "precision=: "),
        (list, {"meter": "rapl", "powercap": "no-such-folder"}, "no-such-folder"),
        (list, {"gpus": "no-such-card"}, "NVML|no-such-card"),
        (list, QUICK | {"units": {"token": 0}}, "the count of 'token' is 0"),
    ],
)
def test_its_errors_name_arguments_and_no_flag(function, options, message):
    with pytest.raises(EnergybenchError, match=message) as raised:
        measure_energy(function, **options)
    assert "--energybench" not in str(raised.value)


@pytest.mark.rig
def test_it_finds_the_gpu_that_the_work_wakes_and_tests_its_sensors_once(gpus):
    gpus("a100", "a100")
    output = output_of("""
        import rig
        gpu = rig.Gpu(1)
        from pytest_energybench.errors import EnergybenchError
        for options in ({}, {}, {"gpus": 0, "max_time": 1}):
            try:
                print(json.dumps(measure_energy(gpu.launch, (240, 0.002), sync=gpu.synchronize, **options).to_json()))
            except EnergybenchError as error:
                print(json.dumps(str(error)))
    """)
    first, second, misnamed = map(json.loads, output.splitlines())
    for record in (first, second):
        assert record["metrics"]["energy"]["value"] == pytest.approx(JOULES, rel=0.03)
        assert record["meter"]["devices"][0]["uuid"] not in misnamed
    assert first["sampling"]["learning_s"] > second["sampling"]["learning_s"] == 0
    assert "stayed idle" in misnamed
    assert "Check gpus=" in misnamed
