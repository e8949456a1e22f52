"""Simulated cards with the habits of real ones: doubtful rings, stale utilisation, hidden neighbours, hunting."""

import sys

import pytest
from on_the_rig import JOULES, energy, faults, warnings

pytestmark = [pytest.mark.rig, pytest.mark.thorough]

FLAT = {"leak_w_per_k": 0, "load_leak_w_per_k": 0, "step_share": 0, "creep_share": 0}
AUTO = ("--energybench", "--benchmark-autosave")
WINDOW = """
    def test_window(energy_meter):
        with energy_meter.window(sync=gpu.synchronize):
            kernel(400, {seconds})
"""


@pytest.mark.parametrize(
    ("ring", "seconds", "source"),
    [
        ({"ring_window_s": 1}, 1.5, "counter"),
        ({"ring_lag_s": 0.3}, 1.5, "counter"),
        ({"ring_lag_s": 0.12}, 1.0, "counter"),
        ({"ring_lag_s": 1.5}, 0.9, "counter"),
        ({"ring_window_s": 1, "counter_period_s": 0}, 1.5, "instant"),
        ({"ring_ahead_s": 0.3}, 1.0, "ring"),
        ({"ring_from_boot": True}, 1.0, "ring"),
    ],
    ids=str,
)
def test_a_runs_first_window_is_right_whatever_the_ring(gpus, run, saved, ring, seconds, source):
    gpus("h100-sxm", **FLAT, **ring)
    run(WINDOW.format(seconds=seconds), "-k", "window").assert_outcomes(passed=1, deselected=1)
    record = saved()["test_window"]
    assert record["meter"]["source"] == source
    assert energy(record) == pytest.approx(400 * seconds, rel=0.07 if source == "instant" else 0.03)
    assert any("ring trails" in note for note in record["notes"]) == (source != "ring")


def test_a_ring_of_long_means_spoils_neither_repeated_calls_nor_idle_power_and_is_remembered(gpus, run, saved):
    gpus("h100-sxm", **FLAT, ring_window_s=1)
    run("", "--energybench-strict").assert_outcomes(passed=1)
    record = saved()["test_first"]
    assert energy(record) == pytest.approx(JOULES, rel=0.02)
    # It rests on two steps of the counter, which a busy host times badly. The ring's means would give 180 W or more.
    assert record["meter"]["devices"][0]["idle_w"] == pytest.approx(120, rel=0.15)

    run("def test_too_light_to_tell(energybench): measure(energybench, lambda: kernel(122))", "-k", "light")
    assert saved()["test_too_light_to_tell"]["meter"]["source"] == record["meter"]["source"] == "counter"


def test_a_counter_that_lags_gives_way_too(gpus, run, saved):
    gpus("v100", **FLAT, counter_lag_s=0.5)
    run().assert_outcomes(passed=1)
    assert saved()["test_first"]["meter"]["source"] == "instant"


def test_a_stale_utilisation_decides_nothing(gpus, run, saved):
    gpus("h100-sxm", **FLAT)
    source = """
        from pytest_energybench.system import device

        def test_on_the_cpu_beside_old_tensors(energybench, monkeypatch):
            import pynvml
            uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0))
            monkeypatch.setattr(device, "uuids_in_use", lambda: (uuid,))
            energybench(sum, range(1000))

        def test_saturated_after_a_rest(energybench):
            energybench(lambda: (kernel(400, 0.02), gpu.synchronize()))

        def test_waits_for_the_host(energybench):
            measure(energybench, lambda: (kernel(400, 0.0005), time.sleep(0.01)))
    """
    run(source, base=AUTO).assert_outcomes(passed=4)
    _, on_the_cpu, saturated, waiting = saved().values()
    assert on_the_cpu["meter"]["kind"] != "nvml"
    assert energy(saturated) == pytest.approx(8, rel=0.05)
    assert saturated["meter"]["devices"][0].get("busy_share", 1) > 0.8
    assert "idle (" not in warnings(saturated)
    assert waiting["meter"]["devices"][0]["busy_share"] == pytest.approx(0.05, abs=0.02)
    assert "waiting for the host" in warnings(waiting)
    assert "--energybench" not in warnings(waiting)

    run(source, "-k", "waits", "--energybench-max-time=0.6").assert_outcomes(passed=1, deselected=3)
    assert any("may be waiting for the host" in note for note in saved()["test_waits_for_the_host"]["notes"])


@pytest.mark.parametrize("hides_idle_event", [False, True])
def test_a_neighbour_that_the_process_list_leaves_out_is_named(gpus, run, saved, hides_idle_event):
    gpus("h100-sxm", **FLAT, hides_idle_event=hides_idle_event)
    source = """
        @pytest.mark.parametrize("watts", [150, 0])
        def test_neighbour(energybench, watts):
            gpu.fault(rig.Fault.NEIGHBOUR, watts)
            measure(energybench)
    """
    run(source, "--energybench-max-time=2").assert_outcomes(passed=2, failed=1)
    assert ["another process" in faults(record) for record in saved().values()] == [False, True, False]


def test_a_hidden_neighbour_that_leaves_just_after_the_measurement_is_not_in_the_figure(gpus, run, saved):
    gpus("h100-sxm", **FLAT, hides_idle_event=True)
    source = """
        def test_shared(energybench):
            called_s = [time.monotonic() + 1]

            def leave():
                while time.monotonic() < called_s[-1] + 0.8:
                    time.sleep(0.05)
                gpu.fault(rig.Fault.NEIGHBOUR, 0)

            gpu.fault(rig.Fault.NEIGHBOUR, 150)
            threading.Thread(target=leave).start()
            measure(energybench, lambda: (kernel(), called_s.append(time.monotonic())))
    """
    run(source).assert_outcomes(passed=2)
    assert energy(saved()["test_shared"]) == pytest.approx(JOULES, rel=0.03)


def test_work_whose_first_calls_wake_no_gpu_is_found_there_all_the_same(gpus, run, saved):
    gpus("a100", **FLAT)
    source = """
        def test_compiles(energybench):
            pauses_s = iter([1, 1, 1])
            measure(energybench, lambda: time.sleep(pause_s) if (pause_s := next(pauses_s, 0)) else kernel())
    """
    run(source, "-k", "compiles", base=AUTO).assert_outcomes(passed=1, deselected=1)
    assert energy(saved()["test_compiles"]) == pytest.approx(JOULES, rel=0.03)


def test_a_neighbour_that_was_there_first_is_not_taken_for_idle_power(gpus, run, saved):
    gpus("h100-sxm", **FLAT, hides_idle_event=True)
    source = """
        gpu.fault(rig.Fault.NEIGHBOUR, 100)

        def test_after_it_left(energybench):
            gpu.fault(rig.Fault.NEIGHBOUR, 0)
            measure(energybench)
    """
    run(source, "--energybench-max-time=2").assert_outcomes(passed=1, failed=1)
    beside, alone = saved().values()
    assert "another process" in faults(beside)
    assert alone["meter"]["devices"][0]["idle_w"] == pytest.approx(120, rel=0.03)


def test_a_gpu_that_other_processes_work_on_for_us_is_metered(gpus, run, saved):
    gpus("a100", "a100", "a100", **FLAT)
    source = """
        import pynvml
        from pytest_energybench.system import device

        rig.Gpu(2).fault(rig.Fault.NEIGHBOUR, 100)

        @pytest.fixture(autouse=True)
        def tensors_on_gpu_0(monkeypatch):
            uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0))
            monkeypatch.setattr(device, "uuids_in_use", lambda: (uuid,))

        def on_both(seconds=0.01):
            other = rig.Gpu(1)
            kernel(300, seconds), kernel(300, seconds, other), gpu.synchronize(), other.synchronize()

        def test_window(energy_meter):
            with energy_meter.window():
                on_both(0.9)

        def test_both(energybench):
            energybench(on_both)
    """
    flags = ("--energybench-max-time=0.8", "-k", "both or window")
    run(source, *flags, base=AUTO).assert_outcomes(passed=2, deselected=1)
    window, both = saved().values()
    assert len(window["meter"]["devices"]) == len(both["meter"]["devices"]) == 2
    assert energy(window) == pytest.approx(2 * 300 * 0.9, rel=0.05)
    assert energy(both) == pytest.approx(6, rel=0.05)

    gate = ("--benchmark-compare", "--energybench-compare-fail=energy:50%", "--energybench-max-time=0.8")
    run(source, *gate, "-k", "both", base=AUTO).assert_outcomes(passed=1, deselected=2)


def test_at_the_cap_the_clock_is_given_time_to_settle(gpus, run, saved):
    gpus("h100-sxm", **FLAT)
    run("def test_capped(energybench): measure(energybench, lambda: kernel(800))", "-k", "capped")
    record = saved()["test_capped"]
    assert energy(record) == pytest.approx(700 * 0.002 * (800 - 115) / (700 - 115), rel=0.015)
    assert record["meter"]["devices"][0]["capped_share"] == 1
    assert record["trace"]["span_s"][0] >= 2.9


class Garbled(str):
    def encode(self):
        return b"\xf8\x95\xa0\x81\x8e"


def test_a_name_that_is_no_utf8_stops_nothing(gpus, run, saved, pytester):
    gpus("a100", name=Garbled())
    run("", "--energybench-max-time=0.3").assert_outcomes(passed=1)
    assert saved()["test_first"]["meter"]["devices"][0]["name"] == r"\xf8\x95\xa0\x81\x8e"


def test_the_doctor_names_a_ring_that_trails(gpus, pytester):
    gpus("h100-sxm", ring_lag_s=0.3)
    pytester.makepyfile(load="import rig\ngpu = rig.Gpu()\ndef run(s): gpu.launch(400, s); gpu.synchronize()")
    result = pytester.run(sys.executable, "-m", "pytest_energybench", "doctor", "--load", "load:run")
    result.stdout.fnmatch_lines(["*We will read the counter*", "*its ring trails*"])
