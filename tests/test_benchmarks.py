import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted([*BENCHMARKS.glob("*.py"), *BENCHMARKS.glob("*/__main__.py")])


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: str(script.relative_to(BENCHMARKS)))
@pytest.mark.thorough
def test_a_benchmark_finds_all_that_it_imports(pytester, monkeypatch, script):
    """They take too long to run here, so a name that moves would break one unnoticed."""
    monkeypatch.setenv("PYTHONPATH", str(script.parent))
    assert pytester.run(sys.executable, "-c", "import runpy, sys; runpy.run_path(sys.argv[1])", script).ret == 0
