"""Has a kernel that is the same on both sides run the same autotuned configuration on both.

Two configurations can be as fast as each other and draw other power, and then the timer's noise chooses. So the
sides' processes take the head's choices: Triton's from its autotuners, and Inductor's from its cache.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import importlib
import inspect
import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_TRITON = "triton.runtime.autotuner"
_INDUCTOR, _INDUCTORS_FOLDER = "torch._inductor.runtime.triton_heuristics", "TORCHINDUCTOR_CACHE_DIR"
_PLAIN = (int, float, str, type(None))


class Choices(NamedTuple):
    triton: Mapping[str, Mapping[tuple[object, ...], str]] = {}
    """By a hash of a kernel's source and configurations, and then by its tuning key: the configuration, as text."""
    inductor: Mapping[str, bytes] = {}
    """By path in Inductor's cache, which is a hash of the kernel's source: the file that holds its choice."""


class Autotuners:
    """Those of this process. Nothing of ours runs when a kernel is launched."""

    def __init__(self) -> None:
        self._tuners: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        """Each with its hash, once that is known."""
        self._adopted = Choices()
        self._restore: contextlib.ExitStack | None = None

    def choices(self) -> Choices:
        triton = {}
        if _TRITON in sys.modules:
            self._watch()
        for tuner in list(self._tuners):
            plain = (item for item in tuner.cache.items() if all(isinstance(one, _PLAIN) for one in item[0]))
            if chosen := {key: str(config) for key, config in plain}:
                self._tuners[tuner] = identity = self._tuners[tuner] or _identity(tuner)
                triton[identity] = chosen
        inductor = {}
        if _INDUCTOR in sys.modules and (folder := os.environ.get(_INDUCTORS_FOLDER)):
            for path in Path(folder).glob("*/*.best_config"):
                with contextlib.suppress(OSError):  # another process has just cleared the cache
                    inductor[str(path.relative_to(folder))] = path.read_bytes()
        return Choices(triton, inductor)

    def adopt(self, choices: Choices) -> None:
        """Take another process's choices, also for the autotuners that are yet to be made."""
        earlier, self._adopted = self._adopted, choices
        if choices.triton:
            with contextlib.suppress(ImportError):
                self._watch()
        for tuner in list(self._tuners):
            self._apply(tuner)
        for name, text in choices.inductor.items() if (folder := os.environ.get(_INDUCTORS_FOLDER)) else ():
            if earlier.inductor.get(name) != text:
                (path := Path(folder or "", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text)

    def close(self) -> None:
        if self._restore:
            self._restore.close()

    def _watch(self) -> None:
        """Triton keeps no list of its autotuners, so they are searched for once, and noted as they are made."""
        if self._restore:
            return
        kind, self._restore = importlib.import_module(_TRITON).Autotuner, contextlib.ExitStack()
        make = kind.__init__

        @functools.wraps(make)
        def make_and_note(tuner: Any, /, *args: object, **kwargs: object) -> None:
            make(tuner, *args, **kwargs)
            self._tuners[tuner] = None
            self._apply(tuner)

        self._restore.callback(setattr, kind, "__init__", make)
        kind.__init__ = make_and_note
        self._tuners.update((one, None) for one in gc.get_objects() if issubclass(type(one), kind))

    def _apply(self, tuner: Any) -> None:
        name = f"{tuner.base_fn.__name__} "
        if any(identity.startswith(name) for identity in self._adopted.triton):
            configs = {str(config): config for config in tuner.configs}
            chosen = self._adopted.triton.get(_identity(tuner), {})
            tuner.cache.update({key: configs[text] for key, text in chosen.items() if text in configs})


def _identity(tuner: Any) -> str:
    """Triton's own key holds the line on which the kernel starts, which an edit above it would move."""
    texts, functions, seen = [*map(str, tuner.configs), *tuner.keys], [tuner.base_fn], set()
    while functions:
        if (function := functions.pop()) in seen:
            continue
        seen.add(function)
        with contextlib.suppress(OSError):  # it was made by exec
            texts.append(inspect.getsource(function))
        names = function.__code__.co_names
        used = [function.__globals__.get(name) for name in names]
        used += [vars(module).get(name) for module in used if inspect.ismodule(module) for name in names]
        texts += [repr(one) for one in used if isinstance(one, _PLAIN[:-1]) or type(one).__name__ == "constexpr"]
        helpers = (one for one in used if type(one).__module__.startswith("triton.runtime"))
        functions += [inner for one in helpers if inspect.isfunction(inner := getattr(one, "fn", None))]
    return f"{tuner.base_fn.__name__} {hashlib.sha256(ascii(texts).encode()).hexdigest()}"
