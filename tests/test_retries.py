import json

import pytest

TESTS = """
import os, pytest, retries

@pytest.fixture
def scripted_clock(): pass

def measured_in(request, tmp_path, pid):
    request.node.stash[retries.LOCKS] = tmp_path
    (tmp_path / "CPU.lock").write_text(str(pid))
    assert False

@pytest.mark.rig
def test_marked(): assert False
def test_measures(request, tmp_path): measured_in(request, tmp_path, os.getpid())
def test_in_a_child(request, tmp_path, scripted_clock): measured_in(request, tmp_path, 1)
def test_scripted(request, tmp_path, scripted_clock): measured_in(request, tmp_path, os.getpid())
def test_pure(): assert False
"""


@pytest.mark.parametrize(
    ("chosen", "retried"), [("marked or measures or child", 3), ("marked or scripted", 0), ("marked or pure", 0)]
)
def test_failures_are_run_again_only_if_all_ran_in_real_time(pytester, chosen, retried):
    pytester.makepyfile(TESTS)
    pytester.runpytest("-p", "retries", "-k", chosen, "-Wignore")
    path = pytester.path / ".pytest_cache/v/retries"
    assert len(json.loads(path.read_text()) if path.exists() else []) == retried
