import torch
from hypothesis import given, settings

from pytest_energybench import EnergyBench, EnergyMeter, capture
from pytest_energybench.kernels import strategies


def decode(steps):
    return [sum(range(2000)) for _ in range(steps)]


def test_call(energybench: EnergyBench):
    assert torch.equal(energybench(torch.add, torch.ones(4), other=torch.ones(4)), torch.full((4,), 2.0))
    energybench.extra_info["owner"] = "kernels"
    assert energybench.enabled


def test_pedantic(energybench):
    energybench.pedantic(
        target=decode, setup=lambda: ((8,), {}), sync=lambda: None, units={"token": len}, fingerprint="eight"
    )
    result = energybench.result
    energy = result.metrics["energy_per_token"]
    assert energy.low <= energy.value <= energy.high
    assert (result.meter.estimated, result.to_json()["schema"], result.sampling.calls > 0) == (True, 1, True)


def test_window(energy_meter: EnergyMeter):
    with energy_meter.window(sync=None, units={"request": 1}, fingerprint="once") as window:
        window.units["token"] = len(decode(5000))
    assert {"energy_per_request", "energy_per_token"} <= set(window.result.metrics)


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(strategies.inputs("datasets/scale.json", max_size=8), strategies.axes("datasets/scale.json", max_size=8))
def test_strategies(inputs, axes):
    assert inputs["x"].shape[1] == 256
    assert axes["rows"] <= 8


def test_capture(tmp_path):
    with capture(lambda x: x * 2, tmp_path / "doubled.json", workload="double", max_entries=1) as double:
        double(torch.ones(3))
    assert (tmp_path / "doubled.json").exists()
