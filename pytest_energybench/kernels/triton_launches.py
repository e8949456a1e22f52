"""What Triton did in a call: its launches, the configuration that an autotuner chose, and what it interpreted."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any


@dataclasses.dataclass
class Launches:
    autotuned: dict[str, str] = dataclasses.field(default_factory=dict)
    """By kernel, each configuration that was launched."""
    were_interpreted: bool = False
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """By kernel, how often it was launched."""

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Neither library keeps a list of its autotuners, so their launches are watched."""
        watchers = {
            ("triton.runtime.autotuner", "Autotuner"): self._note_triton,
            ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner"): self._note_inductor,
            ("triton.runtime.interpreter", "InterpretedFunction"): self._note_interpreter,
            ("triton.runtime.jit", "JITFunction"): self._count,
        }
        with contextlib.ExitStack() as patches:
            for (module, name), note in watchers.items():
                if launcher := getattr(sys.modules.get(module), name, None):
                    patches.callback(setattr, launcher, "run", launcher.run)
                    launcher.run = _followed_by(launcher.run, note)
            yield

    def _note_triton(self, tuner: Any) -> None:
        self._note(tuner.base_fn.__name__, str(tuner.best_config))

    def _note_inductor(self, tuner: Any) -> None:
        self._note(tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__, str(tuner.launchers[0].config))

    def _note_interpreter(self, kernel: Any) -> None:
        self.were_interpreted = True
        self._count(kernel)

    def _count(self, kernel: Any) -> None:
        self.counts[kernel.fn.__name__] += 1

    def _note(self, kernel: str, config: str) -> None:
        self.autotuned[kernel] = "; ".join(dict.fromkeys([*self.autotuned.get(kernel, config).split("; "), config]))


def _followed_by(run: Callable[..., object], note: Callable[[Any], None]) -> Callable[..., object]:
    def run_and_note(launcher: object, /, *args: object, **kwargs: object) -> object:
        result = run(launcher, *args, **kwargs)
        with contextlib.suppress(AttributeError, LookupError):  # another release may keep it elsewhere
            note(launcher)
        return result

    return run_and_note
