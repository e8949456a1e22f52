"""The hooks that this plugin offers to others, and to a conftest.py.

PYTEST_DONT_REWRITE: it has no asserts, and rewriting would slow every start.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_energybench.items import ItemKind
    from pytest_energybench.options import Options


@pytest.hookspec(historic=True)
def pytest_energybench_kinds(config: pytest.Config, options: Options) -> Sequence[ItemKind[Any]] | None:
    """Give kinds of item, each of which turns the data files that it claims into tests.

    Called once for each plugin, and only under --energybench. Kernels and models are offered a file last.
    """
