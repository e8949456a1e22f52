"""The NVML meter on simulated cards. The bounds are loose, as these share a machine; score.py is the exact one."""

import json
import subprocess
import sys
import textwrap

import pytest
import rig
from on_the_rig import JOULES, energy, faults, warnings

pytestmark = pytest.mark.rig


@pytest.mark.parametrize(
    ("card", "source"), [("a100", "ring"), ("h100", "counter"), ("rtx4090", "instant"), ("p100", "instant")]
)
def test_each_card_is_read_by_a_source_that_it_can_be_trusted_on(gpus, run, saved, card, source):
    gpus(card, leak_w_per_k=0)
    result = run("""
        def test_aliasing(energybench):
            measure(energybench, lambda: (kernel(240, 0.03), kernel(120, 0.07)))
    """)
    result.assert_outcomes(passed=2)
    first, aliasing = saved().values()
    assert first["meter"]["source"] == source
    assert first["meter"]["estimated"] is False
    assert energy(first) == pytest.approx(JOULES, rel=0.03)
    assert energy(aliasing) == pytest.approx(240 * 0.03 + 120 * 0.07, rel=0.03)
    device, model = first["meter"]["devices"][0], rig.load_cards()[card]
    assert device["uuid"].startswith("GPU-")
    assert device["power_limit_w"] == model.limit_w
    assert device["temperature_c"] > 35
    assert device["sm_clock_mhz"] > 1500
    above_idle_j = (240 - model.idle_w - model.tail_w) * 0.002
    assert first["metrics"]["energy_above_idle"]["value"] == pytest.approx(above_idle_j, rel=0.06)


def test_faults_of_the_counter_leave_the_figure_right(gpus, run, saved):
    gpus("v100", leak_w_per_k=0)
    result = run("""
        @pytest.mark.parametrize("fault, amount", [("RESET", 1), ("NOT_READY", 20), ("STALL", 0.7)])
        def test_fault(energybench, fault, amount):
            soon(rig.Fault[fault], amount)
            measure(energybench)

        def test_never_ready(energybench):
            gpu.fault(rig.Fault.NOT_READY, 1e9)
            measure(energybench)
    """)
    result.assert_outcomes(passed=5)
    records = saved()
    assert {name: energy(one) for name, one in records.items()} == dict.fromkeys(
        records, pytest.approx(JOULES, rel=0.03)
    )
    assert "counter was reset" in warnings(records["test_fault[RESET-1]"])
    assert "not in ready state" in warnings(records["test_never_ready"])
    assert records["test_never_ready"]["meter"]["source"] == "instant"


def test_frozen_and_lost_cards_are_errors_and_never_figures(gpus, run, saved):
    gpus("a100")
    result = run("""
        def test_frozen(energybench):
            gpu.fault(rig.Fault.FROZEN)
            measure(energybench)

        def test_frozen_window(energy_meter):
            with energy_meter.window(sync=gpu.synchronize):
                kernel(seconds=0.1)

        def test_lost(energybench):
            gpu.fault(rig.Fault.FROZEN, 0)
            soon(rig.Fault.LOST, after_s=0.1)
            measure(energybench)
    """)
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["*test_frozen _*", "*are frozen*", "*_window _*", "*are frozen*", "GPU 0*is lost*"])
    result.stdout.no_fnmatch_line("*Traceback*")
    assert list(saved()) == ["test_first"]


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.thorough
def test_throttling_and_neighbours_are_waited_out_or_fail_the_test(gpus, run, saved, hidden):
    gpus("a100", hides_processes=hidden, leak_w_per_k=0)
    result = run(
        """
        @pytest.mark.parametrize("lasts_s", [2, None], ids=["passes", "stays"])
        @pytest.mark.parametrize("fault, amount", [("THROTTLE", 0x40), ("NEIGHBOUR", 80)], ids=["hot", "shared"])
        def test_it(energybench, fault, amount, lasts_s):
            gpu.fault(rig.Fault[fault], amount)
            if lasts_s:
                soon(rig.Fault[fault], 0, after_s=lasts_s + 1.5 * (fault == "NEIGHBOUR"))
            measure(energybench)
            gpu.fault(rig.Fault[fault], 0)
        """,
        "--energybench-max-time=1",
    )
    result.assert_outcomes(passed=3, failed=2)
    records = saved()
    for name in ("test_first", "test_it[hot-passes]", "test_it[shared-passes]"):
        assert energy(records[name]) == pytest.approx(JOULES, rel=0.03), name
    assert "hardware thermal slowdown" in faults(records["test_it[hot-stays]"])
    assert "another process is using it" in faults(records["test_it[shared-stays]"])


@pytest.mark.thorough
def test_a_named_gpu_that_stays_idle_fails_and_one_that_is_left_out_fails_a_gate(gpus, run, saved):
    gpus("a100", "a100", leak_w_per_k=0)
    source = """
        other = rig.Gpu(1)

        def test_elsewhere(energybench):
            energybench.pedantic(lambda: kernel(on=other), sync=other.synchronize)

        def test_on_both(energybench):
            time.sleep(2)
            energybench(lambda: (kernel(240, 0.01), kernel(240, 0.01, other), gpu.synchronize(), other.synchronize()))
    """
    result = run(source, "--energybench-max-time=1", "--energybench-budget=energy:100J", "-k", "not first")
    result.assert_outcomes(failed=2, deselected=1)
    elsewhere, on_both = saved().values()
    assert "stayed idle" in faults(elsewhere)
    assert on_both["verdict"]["codes"] == ["blind-spot"]
    assert "also runs on GPU 1" in on_both["verdict"]["reason"]


@pytest.mark.thorough
def test_a_counter_of_the_whole_module_is_no_cause_for_a_warning(gpus, run, saved):
    gpus("h100", counter_gain=1.5, leak_w_per_k=0)
    run("", "--energybench-strict").assert_outcomes(passed=1)
    assert energy(saved()["test_first"]) == pytest.approx(JOULES, rel=0.03)
    assert "holds the whole module" in str(saved()["test_first"]["notes"])


@pytest.mark.thorough
def test_sources_that_disagree_are_reported(gpus, run, saved):
    gpus("v100", counter_gain=0.9, leak_w_per_k=0)
    run().assert_outcomes(passed=1)
    record = saved()["test_first"]
    assert "sources disagree" in warnings(record)
    assert energy(record) == pytest.approx(JOULES, rel=0.03)


@pytest.mark.thorough
@pytest.mark.parametrize("clocks_fall_after_s", [0.5, 1.4])
def test_a_counter_that_reads_low_is_found_though_idle_power_falls(gpus, run, saved, clocks_fall_after_s):
    gpus("v100", counter_gain=0.96, tail_w=40, tail_s=clocks_fall_after_s)
    run("", "--energybench-max-time=0.2").assert_outcomes(passed=1)
    assert saved()["test_first"]["meter"]["source"] == "instant"


@pytest.mark.thorough
def test_another_monitor_that_polls_the_card_does_not_spoil_the_figure(gpus, run, saved):
    gpus("rtx4090", leak_w_per_k=0)
    poll = "import pynvml as n, time\nn.nvmlInit()\nwhile time.sleep(0.02) or n.nvmlDeviceGetTotalEnergyConsumption(n.nvmlDeviceGetHandleByIndex(0)): pass"  # noqa: E501
    with subprocess.Popen([sys.executable, "-c", poll]) as monitor:
        run().assert_outcomes(passed=1)
        monitor.kill()
    assert energy(saved()["test_first"]) == pytest.approx(JOULES, rel=0.03)
    assert "loses energy when it is polled" in saved()["test_first"]["notes"][0]


@pytest.mark.thorough
def test_a_card_keeps_its_source_from_run_to_run(gpus, run, saved):
    gpus("v100", counter_gain=0.9)
    run("", "--energybench-max-time=0.2")
    gpus("v100")
    run("", "--energybench-max-time=0.2")
    assert [saved(place)["test_first"]["meter"]["source"] for place in (0, 1)] == ["instant", "instant"]


def test_a_time_limit_too_short_for_the_sensor_is_not_taken_for_an_idle_gpu(gpus, run, saved):
    gpus("p100", power_period_s=0.2, power_window_s=0.04)
    run("", "--energybench-max-time=0.1").assert_outcomes(passed=1)
    found = saved()["test_first"]["metrics"]["energy"]
    assert found["low"] < 1.05 * JOULES < 1.1 * found["high"]


def test_a_card_without_sensors_is_a_usage_error(gpus, run):
    gpus("jetson")
    result = run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*has no power or energy sensor*"])


def test_a_gpu_that_is_not_there_is_a_usage_error_that_lists_the_others(gpus, run):
    gpus("a100")
    run("", "--energybench-gpus=3").stderr.fnmatch_lines(["*'3' matches no GPUs. Choose from: 0 (GPU-*"])


@pytest.mark.thorough
def test_windows_and_awkward_loops(gpus, run, saved):
    gpus("h100", leak_w_per_k=0, creep_share=0)
    result = run(
        """
        def test_long_window(energy_meter):
            with energy_meter.window(sync=gpu.synchronize) as window:
                kernel(400, 1.5)
                window.units["token"] = 100

        def test_short_window(energy_meter):
            with energy_meter.window(sync=gpu.synchronize):
                kernel(400, 0.02)

        def test_holds_the_gil(energybench):
            hold = ctypes.PyDLL(None).usleep
            measure(energybench, lambda: (kernel(400, 0.3), hold(290_000)))

        def test_setup(energybench):
            measure(energybench, lambda: kernel(400, 0.01), setup=lambda: kernel(600, 0.01))

        def test_long_call_runs_twice(energybench):
            calls = []
            measure(energybench, lambda: calls.append(kernel(400, 2.0)))
            assert len(calls) == 2
    """,
        "--energybench-max-time=2",
    )
    result.assert_outcomes(passed=6)
    _, long, short, gil, setup, long_call = saved().values()
    assert long["metrics"]["energy_per_token"]["value"] == pytest.approx(6, rel=0.03)
    assert "too short" in warnings(short)
    assert 0 < short["metrics"]["energy"]["low"] < 0.95 * energy(short)  # how often it holds is the estimator's test
    assert energy(gil) == pytest.approx(120, rel=0.03)
    assert energy(setup) == pytest.approx(4, rel=0.08)
    assert energy(long_call) == pytest.approx(800, rel=0.03)


@pytest.mark.thorough
def test_busy_gpus_are_summed_and_kept_apart_and_idle_ones_are_not_counted(gpus, run, saved):
    gpus("a100", "a100", "a100", leak_w_per_k=0)
    run(
        """
        def test_two(energybench):
            other = rig.Gpu(2)
            both = lambda: (kernel(), kernel(120, on=other))
            energybench.pedantic(both, sync=lambda: (gpu.synchronize(), other.synchronize()))
        """,
        "--energybench-gpus=0,1,2",
    ).assert_outcomes(passed=2)
    one, two = saved().values()
    assert energy(one) == pytest.approx(JOULES, rel=0.03)
    assert [device["energy"]["value"] for device in two["meter"]["devices"]] == pytest.approx([0.48, 0.24], rel=0.04)
    assert energy(two) == pytest.approx(0.72, rel=0.04)
    assert any("GPU 1" in note and "not counted" in note for note in two["notes"])


@pytest.mark.thorough
def test_auto_finds_the_gpu_that_unplaced_work_wakes_and_never_estimates_it(gpus, run, saved):
    gpus("v100", "a100", leak_w_per_k=0)
    source = """
        from pytest_energybench.system import device

        gpu = rig.Gpu(1)
        kernel.__defaults__ = (240, 0.002, gpu)

        def test_waits_by_itself(energybench):  # as JAX's block_until_ready does, or vLLM's child process
            energybench(lambda: (kernel(seconds=0.02), gpu.synchronize()))

        def test_on_the_cpu(energybench):
            energybench(sum, range(1000))

        @pytest.fixture
        def tensors_on_gpu_0(monkeypatch):
            import pynvml
            uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0))
            monkeypatch.setattr(device, "uuids_in_use", lambda: (uuid,))

        def test_on_the_cpu_beside_old_tensors(energybench, tensors_on_gpu_0):
            energybench(sum, range(1000))

        def test_light_torch_work(energybench, tensors_on_gpu_0, monkeypatch):
            monkeypatch.setattr(device, "allocations", time.monotonic_ns)
            energybench(time.sleep, 0.001)
    """
    auto = ("--energybench", "--benchmark-autosave", "--energybench-max-time=0.6")
    run(source, base=auto).assert_outcomes(passed=5)
    records = saved()
    on_gpus = {name: one["meter"]["devices"] for name, one in records.items() if one["meter"]["kind"] == "nvml"}
    assert {name: [device["name"] for device in devices] for name, devices in on_gpus.items()} == {
        "test_first": ["Simulated A100"],
        "test_waits_by_itself": ["Simulated A100"],
        "test_light_torch_work": ["Simulated V100"],
    }
    assert energy(records["test_waits_by_itself"]) == pytest.approx(240 * 0.02, rel=0.1)
    assert "waiting for the host" in warnings(records["test_light_torch_work"])
    assert "--energybench" not in warnings(records["test_light_torch_work"])

    gate = ("--benchmark-compare", "--energybench-compare-fail=energy:900%", "-k", "itself or old_tensors")
    run(source, *gate, base=auto).assert_outcomes(passed=2, deselected=3)


def test_a_mig_slice_in_the_mask_gives_its_card_and_fails(gpus, run, saved, monkeypatch):
    gpus("a100", "a100", mig_slices=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", rig.slice_uuid(0, 1))
    run("", "--energybench-gpus=", "--energybench-max-time=0.6").assert_outcomes(failed=1)
    record = saved()["test_first"]
    assert "split by MIG" in faults(record)
    assert energy(record) == pytest.approx(JOULES, rel=0.06)


def test_masks_are_read_as_cuda_reads_them(gpus):
    gpus("a100", "h100", "v100")
    script = """
        import json, os
        from pytest_energybench.meters.nvml import Nvml
        nvml = Nvml()
        uuids = [gpu.uuid for gpu in nvml.gpus]
        masks = [None, "", "2,0", "1,-1,2", uuids[1], f" {uuids[2][:12]}, {uuids[0].lower()}", f"MIG-{uuids[1]}/1/0"]
        def visible(mask):
            os.environ.update({} if mask is None else {"CUDA_VISIBLE_DEVICES": mask})
            return [gpu.index for gpu in nvml.visible()]
        print(json.dumps([visible(mask) for mask in masks]))
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)])
    assert json.loads(printed) == [[0, 1, 2], [], [2, 0], [1], [1], [2, 0], [1]]


def test_the_doctor_finds_what_the_sensors_do_and_its_recording_replays(gpus, pytester, monkeypatch):
    gpus("blind-partial")
    pytester.makepyfile(load="import rig\ngpu = rig.Gpu()\ndef run(s): gpu.launch(200, s); gpu.synchronize()")
    doctor = (sys.executable, "-m", "pytest_energybench", "doctor")
    live = pytester.run(*doctor, "--load", "load:run", "--save", "card.json")
    assert live.ret == 0
    live.stdout.fnmatch_lines(["*counter*100.? ms*", "*instant*100.? ms*", "*counter keeps*", "*read the instant*"])
    (settles,) = [line for line in live.outlines if "settles at" in line]
    assert float(settles.split()[5]) == pytest.approx(202, rel=0.06)
    low_w, high_w = map(float, settles.partition("(")[2].rstrip(").").split(" to "))
    assert high_w - low_w < 0.2 * 202  # calls that alias with the sensor leave it over twice as wide

    monkeypatch.delenv("LD_LIBRARY_PATH")
    replay = pytester.run(*doctor, "--replay", "card.json")
    assert [line for line in replay.outlines if line.startswith("  ")] == [
        line for line in live.outlines if line.startswith("  ")
    ]


def test_the_doctor_says_when_a_card_cannot_be_measured(gpus, pytester):
    gpus("jetson")
    pytester.makepyfile(load="def run(s): pass")
    result = pytester.run(sys.executable, "-m", "pytest_energybench", "doctor", "--load", "load:run")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*Cannot be measured*no power or energy sensor*"])
