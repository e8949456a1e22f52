import contextlib
import dataclasses
import functools
import gc
import json
import os
import shutil
import signal
import sys
import textwrap
import time
import types

import numpy  # noqa: F401 (its BLAS threads spin for a moment after import, which the first estimate would count)
import pytest
import retries
import rig
import with_cuda
from kernel_files import Repo
from on_the_rig import NVML, PRELUDE

from pytest_energybench.system.torch_state import has_compiled_code

# It replaces the standard finder of entry points. Imported inside a pytester run, it would take that finder away
# when the run ends, and no later run would find a plugin.
with contextlib.suppress(ImportError):
    import importlib_metadata  # noqa: F401

CLOCK_STEP_S = 2e-5
collect_ignore = ["results/released"]
UNRELATED_PLUGINS = ["anyio", "huggingface_hub", "hypothesispytest", "platformdirs"]

# Extension modules cannot be imported twice in one process, and these take seconds besides.
KEPT_LOADED = [
    "torch",
    "numpy",
    "transformers",
    "tokenizers",
    "safetensors",
    "accelerate",
    "triton",
    "huggingface_hub",
    "pydantic",
    "pydantic_core",
    "yaml",
    "psutil",
    "pynvml",
    "plotly",
    "hypothesis",
    "pytest_energybench",
    "sympy",
    "mpmath",
    "networkx",
    "jinja2",
    "regex",
    "cpuinfo",
    "multiprocessing",
]


@pytest.fixture(autouse=True)
def _keep_heavy_modules_loaded(monkeypatch):
    """pytester forgets every module that an in-process run imported. Spare those that must not load again."""
    from _pytest.pytester import SysModulesSnapshot

    restore = SysModulesSnapshot.restore

    def restore_all_but_libraries(snapshot):
        roots = (sys.prefix, sys.base_prefix)
        kept = {
            name: module
            for name, module in sys.modules.items()
            if name.partition(".")[0] in KEPT_LOADED
            or str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(roots)
        }
        restore(snapshot)
        sys.modules.update(kept)

    monkeypatch.setattr(SysModulesSnapshot, "restore", restore_all_but_libraries)


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Its runs start without the plugins that came with our tests' dependencies, and skip old garbage as they end."""
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(f"-p no:{name}" for name in UNRELATED_PLUGINS))
    monkeypatch.setenv("COLUMNS", "1000")  # so that a message can be matched as one line
    if has_compiled_code():  # of an earlier test, which would give the work of this one a further call
        sys.modules["torch"].compiler.reset()
    gc.collect()
    gc.freeze()
    return pytester


@pytest.fixture(autouse=True)
def _steady_machine(monkeypatch):
    """So that an in-process verdict does not depend on this machine's neighbours."""
    monkeypatch.setattr("pytest_energybench.measure.cpu_speed.reference_s", lambda: 1e-9)
    monkeypatch.setattr("pytest_energybench.measure.cpu_speed.threads_reference_s", lambda: 1e-9)
    monkeypatch.setattr(
        "pytest_energybench.measure.cpu_speed.host_cache",
        types.SimpleNamespace(recall=lambda *_: "", remember=lambda *_: None),
    )


@pytest.fixture
def scripted_clock(pytester, monkeypatch):
    """Makes work that spins on `time.thread_time` free: each reading moves that clock, and the plugin's, a step on.

    It is the clock of the runs in this process. A run in a new one spins in real time.
    """
    from pytest_energybench.plugin.startup import CLOCK
    from pytest_energybench.system.clock import HOST_CLOCK, Clock

    skipped = types.SimpleNamespace(seconds=0.0)

    def thread_time():
        skipped.seconds += CLOCK_STEP_S
        return skipped.seconds

    clock = Clock(*(lambda real=real: real() + skipped.seconds for real in HOST_CLOCK[:3]))

    class GivesTheClock:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config):
            config.stash[CLOCK] = clock

    monkeypatch.setattr(time, "thread_time", thread_time)
    monkeypatch.setattr(pytester, "inline_run", functools.partial(pytester.inline_run, plugins=(GivesTheClock(),)))
    return clock


@pytest.fixture(autouse=True)
def _private_locks(request, monkeypatch, tmp_path_factory):
    """So that these tests neither wait for a real measurement on this host nor hold one up."""
    folder = request.node.stash[retries.LOCKS] = tmp_path_factory.mktemp("locks")
    monkeypatch.setenv("ENERGYBENCH_LOCK_DIR", str(folder))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # or pytest-benchmark is off in the runs inside tests


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell's background job ignores SIGINT, and its children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _no_stale_bytecode(monkeypatch):
    """Cached bytecode hides an edit that keeps a file's size and is made within the same second."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.fixture(scope="session")
def rig_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the simulated GPUs need Linux and a C compiler")
    return rig.build(tmp_path_factory.mktemp("rig"))


@pytest.fixture
def gpus(rig_library, tmp_path, monkeypatch):
    """gpus("a100", "h100", field=value) powers on simulated cards for the processes that the test starts.

    With cuda=True, torch's CUDA build takes them for real ones.
    """

    def start(*names, cuda=False, **fields):
        if not (tmp_path / rig.LIBRARY).exists():
            shutil.copy(rig_library, tmp_path)
        cards = rig.all_cards()
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(rig.HERE), os.environ.get("PYTHONPATH")])))
        power_on = with_cuda.start if cuda else rig.start
        environment = power_on(tmp_path, [dataclasses.replace(cards[name], **fields) for name in names])
        for name in {"NVML_RIG", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH"} & set(environment):
            monkeypatch.setenv(name, environment[name])
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return start


@pytest.fixture
def repo(pytester):
    return Repo(pytester)


@pytest.fixture
def saved(pytester):
    """saved() is the newest saved run's records by test name; saved.runs() is every saved file, parsed."""

    def runs():
        return [json.loads(path.read_text()) for path in sorted(pytester.path.glob(".benchmarks/*/*.json"))]

    def records(place=-1):
        return {row["name"]: row["extra_info"].get("energybench") for row in runs()[place]["benchmarks"]}

    records.runs = runs
    return records


@pytest.fixture(autouse=True)
def _quick_machine_info(monkeypatch):
    """py-cpuinfo takes up to a second on every save and comparison."""
    monkeypatch.setattr("pytest_benchmark.plugin.get_cpu_info", dict)


@pytest.fixture
def run(pytester):
    """run(source, *flags) runs those tests on the simulated cards, after the prelude's."""

    def run(source="", *flags, base=NVML):
        pytester.makepyfile(test_gpu=PRELUDE + textwrap.dedent(source))
        return pytester.runpytest_subprocess(*base, *flags)

    return run


def pytest_configure(config):
    retries.pytest_configure(config)


def pytest_collection_modifyitems(items):
    """The tests on simulated GPUs keep time and mostly sleep, so they run beside each other, before the busy ones."""
    items.sort(key=lambda item: item.get_closest_marker("rig") is None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and item.config.option.markexpr != "slow":
        pytest.skip("takes minutes: run it with -m slow")
    if item.get_closest_marker("real_servers") and item.config.option.markexpr != "real_servers":
        pytest.skip("needs real servers: run it with `python dev.py servers`")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, or `python dev.py cuda` to simulate one")
