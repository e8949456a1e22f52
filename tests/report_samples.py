"""Records and runs with made-up figures, for the tests of reports."""

import json

from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.run_comparison import judge_saved_run
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.record import Device, MeterInfo, Record, Subject, Trace
from pytest_energybench.results.runs import Run

AWKWARD_NAMES = [
    "<script>document.title='ran'</script>",
    "</script><img src=x onerror=\"document.title='ran'\">",
    "a|b\\|c",
    "=1+1",
    "`code` *bold* _slant_ [link](page) &amp; ~~gone~~",
    "%{x} $x$ <b>bold</b>",
]


def card(uuid="GPU-1111", name="NVIDIA H100", **state):
    return MeterInfo(kind="nvml", source="counter", estimated=False, devices=[Device(name=name, uuid=uuid, **state)])


def cpu_estimate():
    devices = [Device(name="Some CPU", uuid="cpu-1")]
    return MeterInfo(kind="estimate", source="cpu time", estimated=True, devices=devices, watts_per_core=12.5)


def metric(value, unit, share=0.004):
    return Metric(value=value, low=value * (1 - share), high=value * (1 + share), unit=unit)


def record(joules=0.0123, seconds=4e-5, meter=None, **fields):
    metrics = {"energy": metric(joules, "J"), "power": metric(joules / seconds, "W"), "time": metric(seconds, "s")}
    return Record(metrics=metrics, meter=meter or card(), **fields)


def kernel(implementation, joules, seconds, batch_size=4, hidden=4096, launch="graph", **fields):
    axes = {"batch_size": batch_size, "hidden": hidden}
    entry = f"batch_size{batch_size}-hidden{hidden}-3fa9"
    subject = Subject(kind="kernel", workload="rmsnorm", entry=entry, implementation=implementation, axes=axes)
    made = record(joules, seconds, subject=subject, method={"launch": launch}, **fields)
    return {f"datasets/rmsnorm.json::rmsnorm[{entry}-{implementation}]": made}


def model(joules=640.0, seconds=2.0, batch_size=8, precision="bf16", **fields):
    entry, axes = f"batch_size{batch_size}-{precision}", {"batch_size": batch_size, "precision": precision}
    subject = Subject(kind="model", workload="chat", entry=entry, implementation="transformers", axes=axes)
    details = {"dataset": "aienergyscore", "wh_per_1000_queries": joules / 10 / 3.6}
    made = record(joules, seconds, subject=subject, details=details, **fields)
    more = {
        "energy_per_token": metric(joules / 3200, "J/token"),
        "energy_per_request": metric(joules / 10, "J/request"),
        "tokens_per_second": metric(3200 / seconds, "token/s"),
        "time_to_first_token": metric(0.031, "s"),
        "prefill_energy": metric(joules / 4, "J"),
        "decode_energy": metric(joules * 3 / 4, "J"),
    }
    return {f"datasets/chat.yaml::chat[{entry}]": made.replaced(metrics=made.metrics | more)}


def gated(before, after, *fail, **policy):
    limits = Policy.from_flags(fail or ["energy:5%"])
    baseline = Baseline.of([Run("0001_main", before)])
    return judge_saved_run(Run("0002_head", after), baseline, Policy(limits.thresholds, **policy))


def history(count=6):
    """Runs of a kernel on two axes, a swept model and a function. In the last, one kernel regresses."""
    runs = []
    for number in range(1, count + 1):
        drift, records = 1 + 0.003 * (number % 3), {}
        for hidden in (1024, 4096):
            for batch_size in (1, 16, 256):
                size = (2e-6 + batch_size * hidden * 4e-11) * drift
                worse = 1.2 if (number, batch_size, hidden) == (count, 16, 4096) else 1
                records |= kernel("reference", size * 900, size * 3, batch_size, hidden)
                records |= kernel("fused", size * 380 * worse, size, batch_size, hidden)
        for precision, cost in (("bf16", 1), ("fp32", 1.7)):
            for batch_size in (1, 8):
                records |= model(
                    2400 * cost * drift / batch_size**0.7, 9 * cost / batch_size**0.8, batch_size, precision
                )
        records["test_text.py::test_tokenise"] = record(0.05 * drift, 0.004, cpu_estimate())
        for nodeid, made in records.items():
            watts = made.metrics["power"].value
            power_w = [watts * min(1, 0.3 + step / 8) * (1 + 0.01 * (step % 3 - 1)) for step in range(40)]
            trace = Trace(time_s=[step / 10 for step in range(40)], power_w=power_w, span_s=(1.2, 3.8))
            records[nodeid] = made.replaced(trace=trace)
        runs.append(
            Run(f"{number:04}_main", records, datetime=f"2025-03-{number:02}T10:00:00", commit=f"{number}a" * 20)
        )
    return [*runs[:-1], judge_saved_run(runs[-1], Baseline.of([runs[-2]]), Policy.from_flags(["energy:5%"]))]


def save(path, run):
    """As pytest-benchmark would have."""
    rows = [
        {
            "fullname": nodeid,
            "stats": {"mean": made.metrics["time"].value},
            "extra_info": {"energybench": made.to_json()},
        }
        for nodeid, made in run.records.items()
    ]
    rows += [
        {"fullname": nodeid, "stats": {"mean": mean}, "extra_info": {}} for nodeid, mean in run.plain_seconds.items()
    ]
    document = {"machine_info": {}, "commit_info": {"id": run.commit}, "benchmarks": rows, "datetime": run.datetime}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document | {"energybench": run.marks()}, indent=2))
    return path
