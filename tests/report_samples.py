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


def one_regression_in_200():
    before = {f"tests/test_attention.py::test_paged_attention_decode[bf16-{n}]": record() for n in range(200)}
    return gated(before, before | {list(before)[77]: record(0.0139, 4.5e-5)}, "energy:2%")


def mixed_gate():
    """One of each thing that a gate can find."""
    names = ("same", "better", "doubtful", "wrong", "worse", "intended")
    before = {f"t.py::test_{name}": record(0.00099) for name in names}
    costs_j = {"same": 0.00099, "better": 0.0005, "doubtful": 0.00104, "worse": 0.0012, "intended": 0.002}
    after = {f"t.py::test_{name}": record(joules) for name, joules in costs_j.items()}
    after["v.py::test_added[8]"] = record(0.003)
    after["t.py::test_wrong"] = record(0.00099, outcome="failed")
    before |= model(settings={"server.command": "vllm serve {model} --max-num-seqs 64"})
    after |= model(768.0, 2.4, settings={"server.command": "vllm serve {model} --max-num-seqs 8"})
    run = gated(before, after, accept=("test_intended",))
    run.causes["t.py::test_wrong"] = "AssertionError: 12 of 4,096 elements differ."
    run.unaffected, run.vanished = ["u.py::test_far", "u.py::test_away"], ["t.py::test_gone"]
    return run


def plain_run():
    estimated = {"meter": cpu_estimate()}
    records = kernel("reference", 0.01, 8e-4, launch="loop", **estimated)
    records |= kernel("fused", 0.004, 3e-4, launch="loop", notes=["the cache may be warm: B is held."], **estimated)
    records["t.py::test_sort"] = record(0.05, 0.004, notes=["it rests on one call. Measure for longer."], **estimated)
    return Run("now", records | model(25.0, **estimated))


def slo_sweep(limit_s=0.2):
    """A sweep over whole commands, judged with no baseline."""
    records = {}
    for most, joules, ttft_s in ((8, 900.0, 0.05), (64, 640.0, 0.15), (256, 500.0, 0.4)):
        [made] = model(joules, contest="chat", slo={"ttft_p99": limit_s}).values()
        axes = {"server.command": f"vllm serve {{model}} --port {{port}} --max-num-seqs {most} --enforce-eager"}
        subject = made.subject.replaced(entry=f"command_{most}", implementation="openai", axes=axes)
        metrics = made.metrics | {"ttft_p99": metric(ttft_s, "s"), "itl_p50": metric(ttft_s / 10, "s")}
        records[f"chat.yaml::openai[chat-command_{most}]"] = made.replaced(subject=subject, metrics=metrics)
    return judge_saved_run(Run("now", records), Baseline(name=""), Policy())


def dead_server():
    nodeid = "chat.yaml::openai[chat]"
    cause = "The server ended with status 1 before it was ready. The first error in its log is: out of memory."
    return Run("now", {}, unmeasured=[nodeid], causes={nodeid: cause})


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
