import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/generate_overhead.py"


@pytest.mark.thorough
def test_the_benchmark_drives_the_engine_and_gets_the_tokens_of_a_bare_generate(pytester, tiny):
    """It reaches into the engine, so it breaks when that changes. Its exit code is a timing, and is not checked."""
    result = pytester.run(sys.executable, SCRIPT, "--model", tiny["causal"], "--pairs=2")
    result.stdout.fnmatch_lines(["batch size 1: ours / bare = *", "batch size 8: ours / bare = *"])
