"""What a release stored must open in every later one. Never renew the files, which are of simulated cards."""

import json
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "released"
LOAD = """
import rig

gpu = rig.Gpu(0)

def test_load(energybench):
    energybench.pedantic(lambda: gpu.launch({watts}, 0.002), sync=gpu.synchronize)
"""


def test_a_released_recording_replays(pytester):
    recording = RELEASED / "first/recording.json"
    result = pytester.run(sys.executable, "-m", "pytest_energybench", "doctor", "--replay", recording)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*We will read the ring source.", "*The steady load settles at 200.? W*"])


def test_a_released_recording_of_a_faulty_card_gives_the_findings_that_it_gave_then(pytester):
    recording = RELEASED / "second/recording.json"
    result = pytester.run(sys.executable, "-m", "pytest_energybench", "doctor", "--replay", recording)
    findings = [line for line in result.outlines if line.startswith("  ")]
    assert findings == (RELEASED / "second/recording-findings.txt").read_text().splitlines()


@pytest.mark.rig
@pytest.mark.parametrize(("watts", "status"), [(240, "unchanged"), (312, "regressed")])
def test_a_released_run_is_still_a_baseline(gpus, pytester, watts, status):
    gpus("a100")
    pytester.makepyfile(test_load=LOAD.format(watts=watts))
    gate = (f"--benchmark-compare={RELEASED / 'first/simulated-run.json'}", "--energybench-compare-fail=energy:10%")
    result = pytester.runpytest_subprocess("--energybench", "--energybench-gpus=0", "--benchmark-json=now.out", *gate)
    (row,) = json.loads((pytester.path / "now.out").read_text())["benchmarks"]
    assert (row["extra_info"]["energybench"]["verdict"]["status"], result.ret) == (status, status == "regressed")
