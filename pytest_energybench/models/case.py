"""What one model item does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.server_command import Command
from pytest_energybench.models.formats.sweep import SweepPoint, identifier
from pytest_energybench.models.prompt_sets import PromptSet


@dataclasses.dataclass(frozen=True)
class ModelCase:
    workload: str
    implementation: str
    point: SweepPoint
    config: ModelConfig
    selection: PromptSet
    set_up: Callable[..., Any] | None = None
    """The user's `@engine`, if the item runs on one."""
    position: int = 0
    """Among the config's items."""
    command: Command | None = None
    """What starts its server."""

    @property
    def group(self) -> str:
        """Shared by the items that answer like prompts."""
        return " ".join(
            [self.workload, *(f"{key.rpartition('.')[2]}={value}" for key, value in self.point.prompt_axes.items())]
        )

    @property
    def takes_address_from_fixture(self) -> bool:
        return self.implementation == "openai" and not (self.config.base_url or self.command or self.set_up)

    @property
    def id(self) -> str:
        return "-".join(filter(None, [identifier(self.workload) or "config", self.point.label]))
