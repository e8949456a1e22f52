"""Published files that some tests read and that the project may not ship. docs/development.md lists them."""

import os
from pathlib import Path

import pytest

VARIABLE = "ENERGYBENCH_TEST_DATA"


def find(name):
    """Its path, and a mark that skips a test where it is absent."""
    folder = os.environ.get(VARIABLE)
    path = Path(folder or "", name).absolute()
    return path, pytest.mark.skipif(not (folder and path.exists()), reason=f"needs {name} in ${VARIABLE}")
