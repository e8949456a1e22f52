"""Measures steady and pulsed work with the plugin, and again by a long plain window on the counter.

test_validation.py runs this under --energybench, in a process of its own. With WITHOUT_CUDA set, it drives the rig.
"""

import os
import time

import pynvml
import pytest

WINDOW_S = 10 * float(os.environ.get("ENERGYBENCH_VALIDATION_DURATION", 1))
ON_CUDA = "WITHOUT_CUDA" not in os.environ


@pytest.fixture(scope="module")
def card():
    """A heavy call, a light one, and what waits for them."""
    if not ON_CUDA:
        import rig

        gpu = rig.Gpu()
        return lambda: gpu.launch(300, 0.002), lambda: gpu.launch(150, 0.002), gpu.synchronize
    import torch

    from pytest_energybench.system import device

    torch.manual_seed(0)
    a, b, out = (torch.randn(4096, 4096, dtype=torch.float16, device="cuda") for _ in range(3))
    heavy = device.capture_graph(lambda: torch.matmul(a, b, out=out), 4, a.device)  # so that the host keeps up
    return heavy, lambda: torch.cuda._sleep(2_000_000), torch.cuda.synchronize


def repeated(call, wait, seconds):
    """`call`, as many times as take about that long."""
    call(), wait()
    began_s = time.perf_counter()
    for _ in range(10):
        call()
    wait()
    times = max(1, round(seconds * 10 / (time.perf_counter() - began_s)))
    return lambda: [call() for _ in range(times)]


@pytest.mark.parametrize("shape", ["steady", "pulsed"])
def test_against_the_counter(energybench, card, shape):
    heavy, light, wait = card
    phases = [repeated(heavy, wait, 0.015), repeated(light if shape == "pulsed" else heavy, wait, 0.035)]

    def call():
        for phase in phases:
            phase()

    def run_for(seconds):
        calls, until_s = 0, time.perf_counter() + seconds
        while time.perf_counter() < until_s:
            call(), wait()
            calls += 1
        return calls

    run_for(WINDOW_S / 3)  # so that both figures are of a warm card
    energybench.pedantic(call, sync=None if ON_CUDA else wait)
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(energybench.result.meter.devices[0].uuid)
    run_for(1)
    try:
        before_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError_NotSupported:
        return
    calls = run_for(WINDOW_S)
    energybench.extra_info["plain_j"] = (pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) - before_mj) / 1e3 / calls


def test_rerun(energybench, card):
    heavy, _, wait = card
    energybench.pedantic(heavy, sync=None if ON_CUDA else wait)
