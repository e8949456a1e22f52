"""What the tests on simulated cards share."""

NVML = ("--energybench", "--energybench-meter=nvml", "--energybench-gpus=0", "--benchmark-autosave")
PRELUDE = """
import ctypes, threading, time, pytest, rig

gpu = rig.Gpu(0)

def kernel(watts=240, seconds=0.002, on=gpu):
    on.launch(watts, seconds)

def soon(fault, amount=1, after_s=0.2):
    threading.Timer(after_s, gpu.fault, (fault, amount)).start()

def measure(energybench, call=kernel, **more):
    energybench.pedantic(call, sync=gpu.synchronize, **more)

def test_first(energybench):
    measure(energybench)
"""
JOULES = 240 * 0.002


def energy(record):
    return record["metrics"]["energy"]["value"]


def warnings(record):
    return " ".join(record["warnings"])


def faults(record):
    return " ".join(record["faults"])
