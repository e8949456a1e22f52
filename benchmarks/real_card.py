"""Scores the plugin on a real GPU, against long plain windows on its energy counter.

Each trial measures a load at default settings, and then keeps that load running for a window. Every other trial
starts from rest. The card goes on warming during the window, so the error includes that drift.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pynvml
import torch

from pytest_energybench import measure_energy

REST_S, SETTLE_S, CHUNK_S = 3.0, 0.5, 0.04


def graphed(call, calls):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            call()
    return graph.replay


def make_loads():
    torch.manual_seed(0)
    a, b, out = (torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    x, y, small = (torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    copies = graphed(lambda: out.copy_(a), 16)

    def two_phases(products, rest_cycles):
        for _ in range(products):
            torch.matmul(a, b, out=out)
        torch.cuda._sleep(rest_cycles)

    return {
        "small products, graphed": graphed(lambda: torch.matmul(x, y, out=small), 100),
        "copies": copies,
        "large product": lambda: torch.matmul(a, b, out=out),
        "copies, blocking": lambda: ([copies() for _ in range(5)], torch.cuda.synchronize()),
        "two phases, 50 ms": lambda: two_phases(10, 70_000_000),
        "two phases, 330 ms": lambda: two_phases(70, 450_000_000),
    }


def next_update(handle):
    """The time of the counter's next update, and its joules."""
    old_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    while (new_mj := pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) == old_mj:
        time.sleep(0.001)
    return time.perf_counter(), new_mj / 1e3


def window_watts(handle, seconds):
    start_s, start_j = next_update(handle)
    time.sleep(seconds)
    end_s, end_j = next_update(handle)
    return (end_j - start_j) / (end_s - start_s)


def plain_window_j(call, call_s, handle, seconds):
    """The energy of one call: the counter's mean power, times the mean time of a call."""
    calls = max(1, round(CHUNK_S / call_s))

    def run_until(is_over):
        done, start_s = 0, time.perf_counter()
        while not is_over():
            for _ in range(calls):
                call()
            torch.cuda.synchronize()
            done += calls
        return (time.perf_counter() - start_s) / done

    settled_s = time.perf_counter() + SETTLE_S
    run_until(lambda: time.perf_counter() > settled_s)
    with ThreadPoolExecutor(1) as pool:
        # Whole calls, less the wait for the last update, so that no phase of a call counts twice.
        watts = pool.submit(window_watts, handle, max(1, round(seconds / call_s)) * call_s - 0.05)
        return run_until(watts.done) * watts.result()


def trial(name, call, is_rested, window_s):
    time.sleep(REST_S * is_rested)
    start_s = time.perf_counter()
    record = measure_energy(call)
    seconds, energy = time.perf_counter() - start_s, record.metrics["energy"]
    handle = pynvml.nvmlDeviceGetHandleByUUID(record.meter.devices[0].uuid)
    plain_j = plain_window_j(call, record.metrics["time"].value, handle, window_s)
    error, half_width = energy.value / plain_j - 1, (energy.high - energy.low) / 2 / energy.value
    start = "rested" if is_rested else "warm"
    print(
        f"{name:24} {start:6} {record.metrics['power'].value:4.0f} W {error:+7.2%} ±{half_width:.2%} {seconds:4.1f} s"
    )
    holds = energy.low <= plain_j <= energy.high
    return {"load": name, "error": error, "holds": holds, "seconds": seconds, "record": record.model_dump(mode="json")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--window", type=float, default=4.0, help="In seconds. Default: %(default)s.")
    parser.add_argument("--output", type=Path, help="A JSON file for every trial's record.")
    options = parser.parse_args()
    pynvml.nvmlInit()
    loads, trials = make_loads(), []
    for repeat in range(options.repeats):
        for place, (name, call) in enumerate(loads.items()):
            trials.append(trial(name, call, (repeat + place) % 2 == 1, options.window))
            if options.output:
                options.output.write_text(json.dumps(trials))
    errors = [abs(one["error"]) for one in trials]
    print(
        f"{torch.cuda.get_device_name()}: mean error {statistics.fmean(errors):.2%}, worst {max(errors):.2%}; "
        f"the interval holds {sum(one['holds'] for one in trials)} of {len(trials)}; "
        f"median time {statistics.median(one['seconds'] for one in trials):.2f} s"
    )


if __name__ == "__main__":
    main()
