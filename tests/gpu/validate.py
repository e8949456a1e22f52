"""Validates the plugin on this host's GPU in under nine minutes, and writes one file, even if it is cut short."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILE_NAME, FILE_VARIABLE = "gpu-validation.json", "ENERGYBENCH_VALIDATION_FILE"
DURATION_VARIABLE = "ENERGYBENCH_VALIDATION_DURATION"
LIMIT_S = 525
# What only a real card can tell comes first, in case time runs out.
TESTS = ("test_raw_readings.py", "test_workloads.py", "test_graphs.py", "test_validation.py", "test_compiled.py")
LIBRARIES = ("torch", "triton", "transformers", "pytest", "pytest-benchmark")
LOG_CHARACTERS = 50_000


def duration_share():
    """How long the loads run, as a share of the full validation's. Simulated cards need less."""
    return float(os.environ.get(DURATION_VARIABLE, 1))


def host():
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def run_tests(root, output, limit_s, extra, log):
    """pytest's exit status, or None if it was cut short."""
    paths = [str(root / "site"), os.environ.get("PYTHONPATH")]  # a bundle's packages
    environment = os.environ | {FILE_VARIABLE: str(output), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-ra", "-p", "no:cacheprovider", *extra]
    command += [f"tests/gpu/{name}" for name in TESTS]
    deadline_s = time.monotonic() + limit_s
    with (
        open(log.name, errors="replace") as so_far,
        subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log, start_new_session=True) as tests,
    ):
        try:
            while (status := tests.poll()) is None and time.monotonic() < deadline_s:
                time.sleep(0.2)
                print(so_far.read(), end="", flush=True)
        except KeyboardInterrupt:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tests.pid, signal.SIGKILL)  # a process that hangs in the driver heeds nothing less
        print(so_far.read(), flush=True)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--output", type=Path, default=Path(FILE_NAME), help="Default: %(default)s.")
    parser.add_argument("--seconds", type=float, default=LIMIT_S, help="When to stop. Default: %(default)s.")
    options, extra = parser.parse_known_args()
    output = options.output.resolve()
    root = next(folder for folder in Path(__file__).resolve().parents if (folder / "pyproject.toml").exists())
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.default_int_handler)
    try:
        output.write_text(json.dumps({"host": host(), "complete": False}))
    except OSError as error:
        sys.exit(f"{output} cannot be written: {error.strerror}. Pick another --output.")

    with tempfile.NamedTemporaryFile("w") as log:
        status = run_tests(root, output, options.seconds, extra, log)
        said = Path(log.name).read_text(errors="replace")[-LOG_CHARACTERS:]
    found = json.loads(output.read_text())
    output.write_text(json.dumps(found | {"complete": status is not None, "log": said}))
    if status is None:
        sys.exit(f"Cut short. What was found until then is in {output}.")
    if not found.get("tests"):
        sys.exit(f"Nothing ran: check that torch sees a GPU. The log is in {output}.")
    sys.exit(status)


if __name__ == "__main__":
    main()
