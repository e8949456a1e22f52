"""Models as a kind of item: a config has a test for each sweep point and engine."""

from __future__ import annotations

import fnmatch
import inspect
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_energybench.errors import EnergybenchError, InputError, suggestion
from pytest_energybench.formats.validation import place_in
from pytest_energybench.gate.policy import Policy
from pytest_energybench.items import DataFile, Declared, FunctionSpec, ItemKind, ItemSpec, RunningTest
from pytest_energybench.models.case import ModelCase
from pytest_energybench.models.declare import ATTRIBUTE
from pytest_energybench.models.engines.pretrained import ModelCache, load_key
from pytest_energybench.models.engines.server_process import ServerCache
from pytest_energybench.models.formats.config_detection import is_model_config
from pytest_energybench.models.formats.model_config import BUILT_IN_BACKENDS, ModelConfig
from pytest_energybench.models.formats.server_command import PORT, Command, filled_in
from pytest_energybench.models.formats.sweep import read_config
from pytest_energybench.models.prompt_sets import Selector
from pytest_energybench.models.run import run_case

if TYPE_CHECKING:
    from pytest_energybench.options import Options

_NAMES_AN_OUTPUT = re.compile(r"(^|[-_])(log|out|output|pid|socket|trace|profile|save|dump)(s|file)?($|[-_])", re.I)


class Models(ItemKind[ModelCase]):
    decorator = ATTRIBUTE

    def __init__(self, options: Options) -> None:
        self._options, self._loaded = options, ModelCache()
        self._servers = ServerCache(options.invocation.cwd)

    def claims(self, file: DataFile) -> bool:
        return is_model_config(file.path, named=_is_named(file), matched=file.is_matched)

    def would_claim(self, file: DataFile) -> bool:
        return self.claims(file)

    def functions(
        self, file: DataFile, declared: Declared, warn: Callable[[str], None]
    ) -> Sequence[FunctionSpec[ModelCase]]:
        try:
            return self._functions(file.path, declared(ATTRIBUTE))
        except EnergybenchError as error:
            if _is_named(file) or file.is_matched:
                raise
            way_out = "Its keys made it look like a model config. If it is none, leave it out with --ignore."
            raise EnergybenchError(f"{error}\n{way_out}") from None

    def group_of(self, job: ModelCase) -> Hashable:
        return job.command.key if job.command else load_key(job.config)

    def files_named(self, job: ModelCase) -> Iterable[Path]:
        """A server's programs are left out, as they are code, and the base must have its own."""
        words = list(_values_read_by(job.command)) if job.command else []
        named = [job.config.model, job.config.tokenizer, job.selection.path]
        for text in filter(None, [*named, *words]):
            path = self._options.invocation.cwd / os.path.expanduser(text)
            if os.path.exists(path) and (text in named or not _is_program(path)):
                yield path

    def content_of(self, job: ModelCase) -> object:
        return [job.config.model_dump(), job.selection]

    def run(self, job: ModelCase, test: RunningTest) -> None:
        __tracebackhide__ = True
        run_case(job, test, self._loaded, self._servers, self._options)

    def keep_only(self, group: Hashable) -> None:
        self._loaded.keep_only(group)
        self._servers.keep_only(group)

    def close(self) -> None:
        self.keep_only(None)

    def _functions(self, path: Path, engines: Mapping[str, Callable[..., object]]) -> list[FunctionSpec[ModelCase]]:
        name, points = read_config(path)
        selector, positions = Selector(path, self._options.invocation.cwd), itertools.count()
        items: dict[str, list[ItemSpec[ModelCase]]] = {}
        for point in points:
            config = selector.with_folders_found(point.config)
            selection = selector.select(config)
            config = selector.with_replay_decided(config, selection)
            selection = selector.with_times_read(config, selection)
            command = selector.with_files_found(filled_in(config)) if config.server else None
            for backend in _backends(path, config, name, engines):
                case = ModelCase(
                    name, backend, point, config, selection, engines.get(backend), next(positions), command
                )
                items.setdefault(backend, []).append(_item(path, case))
        return [
            FunctionSpec(
                backend or "engine",
                own,
                list(own[0].axes),
                engines.get(backend),
                _parameters(engines.get(backend)),
                ["base_url"] if all(item.job.takes_address_from_fixture for item in own) else [],
            )
            for backend, own in items.items()
        ]


def _values_read_by(command: Command) -> Iterator[str]:
    """Its words and its variables' values, without those whose names say that the server writes there."""
    pairs = list(command.environment.items())
    for before, word in itertools.pairwise(["", *command.arguments]):
        flag, equals, value = word.rpartition("=")
        pairs.append((flag if equals else before if before.startswith("-") else "", value))
    return (value for name, value in pairs if PORT not in value and not _NAMES_AN_OUTPUT.search(name))


def _is_program(path: Path) -> bool:
    if path.is_dir():
        return any(next(path.glob(pattern), None) for pattern in ("*.py", "*/*.py", "*.so"))
    return path.suffix in (".py", ".sh") or ".so" in path.suffixes or (os.access(path, os.X_OK) and not path.suffix)


def _is_named(file: DataFile) -> bool:
    return file.is_named or ".energy." in file.path.name.lower()


def _backends(path: Path, config: ModelConfig, name: str, engines: Mapping[str, object]) -> list[str]:
    """The engines that run this config. An empty name stands for an item with nothing to run."""
    backend = config.chosen_backend
    if backend is None:
        globs = {engine: getattr(function, ATTRIBUTE) for engine, function in engines.items()}
        return [engine for engine, glob in globs.items() if fnmatch.fnmatchcase(name, glob)] or [""]
    if backend not in (known := [*BUILT_IN_BACKENDS, *engines]):
        hint = f"{suggestion(backend, known)} Any OpenAI-compatible server is `openai`; your own needs an @engine."
        raise InputError(path, place_in(path, ["backend"]), f"unknown backend {backend!r}. {hint}")
    return [backend]


def _item(path: Path, case: ModelCase) -> ItemSpec[ModelCase]:
    reason = f"{path.name} names no `model`, and no @engine in a conftest.py above it applies to it."
    skip_reason, limits = (None, _limits(path, case.config)) if case.implementation else (reason, None)
    return ItemSpec(
        case,
        case.workload,
        case.implementation,
        case.id,
        case.point.axes,
        skip_reason,
        limits,
        case.config,
        case.group,
        fills_the_card=bool(case.set_up or case.implementation == "openai" or case.config.device_map),
    )


def _limits(path: Path, config: ModelConfig) -> dict[str, object]:
    limits = {key: config[key] for key in ("fail", "budget") if config[key]}
    for key, given in limits.items():
        try:
            Policy.from_mark(**{key: given})
        except EnergybenchError as error:
            raise InputError(path, place_in(path, [key]), str(error)) from None
    return limits


def _parameters(set_up: Callable[..., object] | None) -> dict[str, bool]:
    """Each parameter but `config`, with whether it must be a fixture: as for a test, those with no default."""
    return {
        name: parameter.default is parameter.empty
        for name, parameter in (inspect.signature(set_up).parameters if set_up else {}).items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name != "config"
    }
