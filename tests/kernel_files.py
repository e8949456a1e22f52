"""A user's repository of kernel files, to run pytest in."""

import json
import textwrap

import pytest

RANDOM = {"type": "random"}
ENVIRONMENT = {"device": "NVIDIA_H100", "libs": {"torch": "2.6.0"}}


def tensor(*shape, dtype="float32"):
    return {"shape": list(shape), "dtype": dtype}


def scalar(dtype="float32"):
    return {"shape": None, "dtype": dtype}


def file(path, format="safetensors", **more):
    return {"format": format, "path": str(path), **more}


def definition(body="x * 2", dtype="float32", width=64, **changes):
    """y = `body` of x, both [n, width]."""
    inputs = changes.get("inputs", ["x"])
    return {
        "name": "op",
        "op_type": "test",
        "axes": {"n": {"type": "var"}, "d": {"type": "const", "value": width}},
        "inputs": {"x": tensor("n", "d", dtype=dtype)},
        "outputs": {"y": tensor("n", "d", dtype=dtype)},
        "reference": f"import torch\ndef run({', '.join(inputs)}):\n    return {body}\n",
        **changes,
    }


def entry(n=4, **inputs):
    return {"axes": {"n": n}, "inputs": inputs or {"x": RANDOM}}


def dataset(*entries, **changes):
    return {"name": "data", "workload": "op", "environment": ENVIRONMENT, "entries": entries or [entry()], **changes}


def solution(name, source, others=(), **spec):
    sources = [{"path": path, "content": textwrap.dedent(text)} for path, text in [("main.py", source), *others]]
    spec = {"language": "python", "target_hardware": ["NVIDIA_H100"], "entry_point": "main.py::run", **spec}
    return {"name": name, "definition": "op", "author": "tests", "spec": spec, "sources": sources}


class Run:
    def __init__(self, recorder, saved):
        self.ret = recorder.ret
        if not isinstance(recorder, pytest.HookRecorder):  # pytest stopped before it was configured
            return
        self.errors = "\n".join(report.longreprtext for report in recorder.getfailedcollections())
        self.skipped_files = [r.longrepr[2] for r in recorder.getreports("pytest_collectreport") if r.skipped]
        finished = recorder.getcalls("pytest_collection_finish")
        self.ids = [item.name for call in finished for item in call.session.items]
        self.outcomes, self.texts = {}, {}
        for report in recorder.getreports("pytest_runtest_logreport"):
            if report.when == "call" or not report.passed:
                name = report.nodeid.partition("::")[2]
                self.outcomes[name] = "error" if report.failed and report.when != "call" else report.outcome
                self.texts[name] = (
                    "{}:{}: {}".format(*place) if type(place := report.longrepr) is tuple else report.longreprtext
                )
        self.rows = json.loads(saved.read_text() or "{}").get("benchmarks", []) if saved.exists() else []

    def _one(self, mapping, prefix):
        (found,) = [
            value
            for name, value in mapping.items()
            if name == prefix or name.startswith(prefix if "[" in prefix else prefix + "[")
        ]
        return found

    def outcome(self, prefix):
        return self._one(self.outcomes, prefix)

    def text(self, prefix):
        return self._one(self.texts, prefix)

    def record(self, prefix):
        return self._one({row["name"]: row["extra_info"]["energybench"] for row in self.rows}, prefix)

    def assert_passed(self, count):
        assert not self.errors
        assert {name: text for name, text in self.texts.items() if text} == {}
        assert list(self.outcomes.values()) == ["passed"] * count, self.outcomes

    def assert_failed(self, prefix, *words, outcome="failed"):
        assert self.outcome(prefix) == outcome, self.text(prefix)
        for word in words:
            assert word in self.text(prefix), self.text(prefix)

    def assert_refused(self, *words):
        assert self.ret in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.USAGE_ERROR)
        for word in words:
            assert word in self.errors, self.errors
        assert ".py:" not in self.errors, "a traceback"


class Repo:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        pytester.makeini("[pytest]")

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".jsonl") and not isinstance(content, str):
            content = "".join(json.dumps(line) + "\n" for line in content)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), encoding="utf-8")
        return path

    def kernels(self, source, folder="."):
        header = "import pytest, torch\nfrom pytest_energybench import kernel\n"
        self.write(f"{folder}/conftest.py", header + textwrap.dedent(source))

    def tests(self, source, name="test_kernels.py"):
        header = "import pytest, torch\nfrom pytest_energybench import definition, kernel\n"
        self.write(name, header + textwrap.dedent(source))
        return self

    def simple(self, kernels="", *entries, **changes):
        self.write("op.json", definition(**changes))
        self.write("data.json", dataset(*entries))
        self.kernels(kernels)
        return self

    def check(self, *args):
        return self._run("--benchmark-disable", *args)

    def collect(self, *args):
        return self._run("--collect-only", *args)

    def measure(self, *args):
        quick = ["--energybench-max-time=0.05", "--energybench-meter=estimate"]
        return self._run(*quick, "--benchmark-json=.saved.json", *args)

    def _run(self, *args):
        (saved := self.path / ".saved.json").unlink(missing_ok=True)
        return Run(self.pytester.inline_run("--energybench", "--energybench-device=cpu", *args), saved)
