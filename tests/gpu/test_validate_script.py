"""validate.py, in a bundle whose tests are stand-ins that need no GPU."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import validate

STAND_INS = """
import os, signal, time, pytest

pytestmark = pytest.mark.gpu

@pytest.mark.parametrize("load", ["steady", "capped"])
def test_load(findings, load):
    if os.environ.get("CUT_AT") == load:
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)
    findings.setdefault("raw_readings", {})[load] = os.getpid()
"""


@pytest.fixture
def run(pytester):
    pytester.makepyprojecttoml('[tool.pytest.ini_options]\npythonpath = ["."]\nmarkers = ["gpu"]')
    pytester.makepyfile(**{f"tests/gpu/{name}": "" for name in validate.TESTS})
    pytester.makepyfile(**{f"tests/gpu/{validate.TESTS[0]}": STAND_INS})
    shutil.copy(validate.__file__, pytester.path)
    shutil.copy(Path(validate.__file__).with_name("conftest.py"), pytester.path / "tests/gpu")
    return lambda *flags: pytester.run(sys.executable, "validate.py", *flags)


def readings():
    return json.loads(Path(validate.FILE_NAME).read_text())["raw_readings"]


def test_a_run_that_was_cut_short_is_resumed_with_nothing_lost_or_repeated(run, monkeypatch):
    monkeypatch.setenv("CUT_AT", "capped")
    run().stderr.fnmatch_lines(["Cut short.*--resume*"])
    first = readings()
    assert list(first) == ["steady"]

    monkeypatch.delenv("CUT_AT")
    for _ in range(2):  # the second has nothing left to run
        assert run("--resume").ret == 0
        assert list(readings()) == ["steady", "capped"]
        assert readings()["steady"] == first["steady"]


@pytest.mark.parametrize(
    ("name", "text", "flags", "said"),
    [
        (validate.PYTHON_FILE, "2.7", (), "*made for Python 2.7, and this is 3.*dev.py bundle 3.*"),
        ("conftest.py", "import not_installed", (), "Nothing ran: pytest ended with status 4*"),
        ("conftest.py", "import pytest\ndef pytest_runtest_setup(): pytest.skip()", (), "*torch sees no GPU*"),
        (validate.FILE_NAME, "{", ("--resume",), "*cannot be resumed*drop --resume."),
    ],
    ids=["another Python", "a missing package", "no GPU", "a damaged file"],
)
def test_when_nothing_can_run_it_names_the_cause(run, name, text, flags, said):
    Path(name).write_text(text)
    result = run(*flags)
    assert result.ret == 1
    result.stderr.fnmatch_lines([said])
