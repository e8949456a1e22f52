"""The plugin's figures and its handling of CUDA, on whatever card is here."""

import json
import shutil
import statistics
import sys
from pathlib import Path

import pytest
from on_the_card import WINDOW_S
from validate import DURATION_VARIABLE, duration_share

from pytest_energybench.meters.nvml import Nvml
from pytest_energybench.system import device


@pytest.fixture
def measure(pytester):
    shutil.copy(Path(__file__).with_name("on_the_card.py"), pytester.path / "test_card.py")

    def measure(*flags):
        result = pytester.runpytest_subprocess("--energybench", "--benchmark-json=run.json", *flags)
        assert result.ret == pytest.ExitCode.OK
        rows = json.loads((pytester.path / "run.json").read_text())["benchmarks"]
        return {row["param"]: row["extra_info"] for row in rows}

    return measure


def joules(row):
    return row["energybench"]["metrics"]["energy"]["value"]


@pytest.mark.gpu
def test_cudas_devices_map_to_nvmls_by_uuid(findings):
    import torch

    nvml, found = Nvml(), findings.setdefault("devices", {})
    for index in range(torch.cuda.device_count()):
        gpu = nvml.find(device.uuid_of(torch.device("cuda", index)))
        found[f"cuda:{index}"] = {"torch": torch.__version__, "driver": nvml.driver, "nvml": str(gpu), "uuid": gpu.uuid}
        assert torch.cuda.get_device_name(index).startswith(gpu.name)


@pytest.mark.gpu
def test_the_default_sync_waits_for_a_side_stream():
    import torch

    held, side = torch.ones(1, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
    assert not side.query()
    device.synchronize()
    assert side.query()
    assert device.uuid_of(held.device) in device.uuids_in_use()


@pytest.mark.gpu
def test_the_doctor_records_the_sensors(pytester, findings):
    result = pytester.run(sys.executable, "-m", "pytest_energybench", "doctor", "--save", "card.json")
    findings["doctor"] = result.outlines
    findings["recording"] = json.loads((pytester.path / "card.json").read_text())
    result.stdout.fnmatch_lines(["*The steady load settles at*"])


@pytest.mark.gpu
def test_our_figure_agrees_with_a_long_plain_window(measure, findings):
    findings["against_the_counter"] = rows = measure("-k", "against")
    if "plain_j" not in rows["steady"]:
        pytest.skip("this card has no energy counter")
    for row in rows.values():
        # Where we do not read the counter, it is known to differ from the other sources by up to 4%.
        limit = 0.02 if row["energybench"]["meter"]["source"] == "counter" else 0.05
        missed_share = 0.1 / WINDOW_S  # two reads of the counter miss up to one update
        assert joules(row) == pytest.approx(row["plain_j"], rel=limit + missed_share)


@pytest.mark.gpu
def test_reruns_agree(measure, findings):
    findings["reruns"] = rows = [measure("-k", "rerun")[None] for _ in range(max(3, round(4 * duration_share())))]
    findings["rerun_spread"] = statistics.stdev(map(joules, rows)) / statistics.mean(map(joules, rows))
    assert findings["rerun_spread"] < 0.02


@pytest.mark.gpu
def test_the_operators_add_up_to_the_whole(pytester, findings):
    """The products are large enough to keep a real card busy. Simulated CUDA waits for the host between them."""
    source = """
        import torch
        def test_it(energybench):
            x, w = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
            energybench(lambda: ((x @ w) @ w.T).relu_())
    """
    pytester.makepyfile(source)
    pytester.runpytest_subprocess("--energybench", "--energybench-operators", "--benchmark-json=run.out")
    [row] = json.loads((pytester.path / "run.out").read_text())["benchmarks"]
    findings["operators"] = record = row["extra_info"]["energybench"]
    parts_j = sum(one["energy"]["value"] for one in record["operators"]) + record["left_over"]["waiting"]["value"]
    assert parts_j == pytest.approx(joules(row["extra_info"]), rel=0.1)


@pytest.mark.gpu
def test_an_illegal_access_is_blamed_on_its_own_test(pytester):
    pytester.makepyfile("""
        import torch
        def test_poisons(energybench):
            energybench(lambda: torch.ones(4, device="cuda")[torch.tensor([99], device="cuda")])
        def test_later(energybench): energybench(torch.ones, 4, device="cuda")
    """)
    result = pytester.runpytest_subprocess("--energybench")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*poisoned the CUDA context*"])


@pytest.mark.rig
@pytest.mark.thorough
def test_the_comparison_with_the_counter_works_on_a_simulated_card(gpus, measure, monkeypatch):
    gpus("h100", leak_w_per_k=0)
    monkeypatch.setenv(DURATION_VARIABLE, "0.3")
    monkeypatch.setenv("WITHOUT_CUDA", "1")
    row = measure("-k", "pulsed", "--energybench-gpus=0")["pulsed"]
    assert joules(row) == pytest.approx(row["plain_j"], rel=0.08)


@pytest.mark.gpu
def test_work_on_the_cpu_is_not_charged_to_a_gpu_that_holds_old_tensors(pytester):
    pytester.makepyfile("""
        import torch
        kept = torch.ones(1024, 1024, device="cuda")
        def test_gpu(energybench):
            energybench(torch.mm, kept, kept)
            assert energybench.result.meter.kind == "nvml"
        def test_cpu(energybench):
            energybench(sum, range(1000))
            assert energybench.result.meter.kind != "nvml"
    """)
    pytester.runpytest_subprocess("--energybench").assert_outcomes(passed=2)
