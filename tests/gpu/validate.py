"""Validates the plugin on this host's GPU in runs of under nine minutes, and writes one file, even if cut short."""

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
# What has yet to run on a real card comes first, in case time runs out.
TESTS = tuple(f"test_{name}.py" for name in ("graphs", "workloads", "validation", "compiled", "paired", "raw_readings"))
LIBRARIES = ("torch", "triton", "transformers", "pytest", "pytest-benchmark")
LOG_CHARACTERS = 50_000
PYTHON_FILE = "python-version"
"""In a bundle: the version that its compiled packages are for."""
NOTHING_COLLECTED = 5  # pytest's exit status


def duration_share():
    """How long the loads run, as a share of the full validation's. Simulated cards need less."""
    return float(os.environ.get(DURATION_VARIABLE, 1))


def host():
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def check_python(root):
    here = ".".join(platform.python_version_tuple()[:2])
    if (root / PYTHON_FILE).exists() and (wanted := (root / PYTHON_FILE).read_text()) != here:
        sys.exit(
            f"{root} was made for Python {wanted}, and this is {here}. "
            f"Run it with python{wanted}, or make another with `dev.py bundle {here}`."
        )


def earlier_findings(output):
    try:
        return dict(json.loads(output.read_text()))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"{output} cannot be resumed: {error}. Name the earlier file with --output, or drop --resume.")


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
    parser.add_argument("--resume", action="store_true", help="Add to that file, running only what has not passed.")
    options, extra = parser.parse_known_args()
    output = options.output.resolve()
    root = next(folder for folder in Path(__file__).resolve().parents if (folder / "pyproject.toml").exists())
    check_python(root)
    earlier = earlier_findings(output) if options.resume else {}
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.default_int_handler)
    try:
        output.write_text(json.dumps(earlier | {"host": host(), "complete": False}))
    except OSError as error:
        sys.exit(f"{output} cannot be written: {error.strerror}. Pick another --output.")

    with tempfile.NamedTemporaryFile("w") as log:
        status = run_tests(root, output, options.seconds, extra, log)
        said = earlier.get("log", "") + Path(log.name).read_text(errors="replace")[-LOG_CHARACTERS:]
    found = json.loads(output.read_text())
    output.write_text(json.dumps(found | {"complete": status is not None, "log": said}))
    if status is None:
        sys.exit(f"Cut short. What was found until then is in {output}. Add --resume to run the rest.")
    if not found.get("tests"):
        cause = f"pytest ended with status {status}, for the reason above" if status else "torch sees no GPU"
        sys.exit(f"Nothing ran: {cause}. The log is in {output}.")
    sys.exit(0 if status == NOTHING_COLLECTED else status)


if __name__ == "__main__":
    main()
