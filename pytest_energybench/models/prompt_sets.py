"""From a config's `dataset` to its prompts."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats.validation import place_in
from pytest_energybench.models.formats import aienergyscore
from pytest_energybench.models.formats.model_config import BUILT_IN_DATASETS, MAX, ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.formats.prompt_files import NO_LENGTH, read_prompts
from pytest_energybench.models.formats.server_command import PORT, Command
from pytest_energybench.models.formats.timestamps import recorded_times_s

LENGTH_MATCHED = "aienergyscore (length-matched)"
ORIGINAL = "aienergyscore (original)"
NOTES = {
    LENGTH_MATCHED: "The prompts are a length-matched edition of AI Energy Score's: the same lengths, other text.",
    ORIGINAL: "The prompts are AI Energy Score's original set, recognised by its fingerprint.",
}


@dataclasses.dataclass(frozen=True)
class PromptSet:
    label: str
    prompts: Sequence[Prompt] = ()
    """Empty for synthetic prompts, which wait for the model's tokenizer."""
    path: Path | None = None
    failed_requests: int = 0
    """How many lines among them were left out, as they record a request that got no reply."""
    recorded_s: Sequence[float] = ()
    """For a replay: when each was sent."""

    @property
    def is_timed_trace(self) -> bool:
        return bool(self.prompts and self.prompts[0].outline and self.prompts[0].timing.timestamp is not None)


class _PromptFile:
    """A file's prompts. It is read once, and no further than they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path, self._unread = path, read_prompts(path)
        self._read: list[Prompt | None] = []
        self._fault: InputError | None = None

    def __iter__(self) -> Iterator[Prompt | None]:
        yield from self._read
        try:
            for prompt in self._unread:
                self._read.append(prompt)
                yield prompt
        except InputError as error:
            self._fault = error
        if self._fault:
            raise self._fault

    @functools.cached_property
    def label(self) -> str:
        return ORIGINAL if aienergyscore.is_original(self._path, filter(None, self)) else self._path.name


class Selector:
    """Finds and reads what one config file refers to. Its sweep points share what was read."""

    def __init__(self, config_path: Path, working_directory: Path) -> None:
        self._config_path = config_path
        self._folders = list(dict.fromkeys([working_directory, config_path.parent]))
        self._read: dict[tuple[object, ...], PromptSet] = {}
        self._file = functools.cache(_PromptFile)

    def select(self, config: ModelConfig) -> PromptSet:
        if config.synthetic:
            return PromptSet("synthetic")
        key = (config.dataset, config.n, config.max_new_tokens)
        if key not in self._read:
            self._read[key] = self._first_prompts(str(config.dataset), config)
        return self._read[key]

    def with_replay_decided(self, config: ModelConfig, selection: PromptSet) -> ModelConfig:
        if config.replay is None and selection.is_timed_trace and config.chosen_backend == "openai":
            has_other_load = bool(config.request_rate) or "concurrency" in config.model_fields_set
            config = config.model_copy(update={"replay": not has_other_load})
        if (config.replay_speed != 1 or config.timestamp_unit) and not config.replay:
            key = "timestamp_unit" if config.timestamp_unit else "replay_speed"
            raise self._error(key, "nothing is replayed, so it would do nothing. Add `replay: true`.")
        if config.replay and not selection.path:
            raise self._error(
                "replay", "these prompts have no timestamps. Name a file in `dataset`, or a request_rate."
            )
        return config

    def with_times_read(self, config: ModelConfig, selection: PromptSet) -> PromptSet:
        if not (config.replay and selection.path):
            return selection
        key = (config.dataset, config.n, config.max_new_tokens, config.timestamp_unit, config.replay_speed)
        if key not in self._read:
            timings = [prompt.timing for prompt in selection.prompts]
            times_s = recorded_times_s(timings, selection.path, config.timestamp_unit, config.replay_speed)
            self._read[key] = dataclasses.replace(selection, recorded_s=times_s)
        return self._read[key]

    def with_files_found(self, command: Command) -> Command:
        """The command, with the paths that are only in the config's folder made absolute."""
        cwd, own = self._folders[0], self._folders[-1]

        def found(argument: str) -> str:
            is_path = bool(re.search(r"[./]", argument)) and PORT not in argument
            is_beside = is_path and os.path.exists(own / argument) and not os.path.exists(cwd / argument)
            return str(own / argument) if is_beside else argument

        return dataclasses.replace(command, arguments=list(map(found, command.arguments)))

    def with_folders_found(self, config: ModelConfig) -> ModelConfig:
        """`model` and `tokenizer` as absolute paths where they are folders. A server's model is only a name."""
        keys = ["tokenizer"] if config.chosen_backend == "openai" else ["tokenizer", "model"]
        found = {key: path for key in keys if config[key] and (path := self._find(config[key], folder=True))}
        return config.model_copy(update={key: str(path) for key, path in found.items()}) if found else config

    def _find(self, written: str, folder: bool = False) -> Path | None:
        spellings = [os.path.expanduser(text) for text in (written, written.replace("\\", "/"))]
        candidates = (base / spelling for base in self._folders for spelling in spellings)
        return next(filter(os.path.isdir if folder else os.path.isfile, candidates), None)

    def _first_prompts(self, name: str, config: ModelConfig) -> PromptSet:
        source: Iterable[Prompt | None]
        if name == "aienergyscore":
            path, source = None, (Prompt(text, config.max_new_tokens) for text in aienergyscore.built_in_texts())
        else:
            path = self._find(name)
            if path is None:
                raise self._error("dataset", self._not_found(name))
            source = self._file(path)
        prompts, failed = list[Prompt](), 0
        for prompt in source:
            if prompt is None:
                failed += 1
                continue
            has_length = prompt.max_new_tokens != NO_LENGTH
            prompts.append(prompt if has_length else dataclasses.replace(prompt, max_new_tokens=config.max_new_tokens))
            if len(prompts) == config.n:
                break
        if not prompts:
            raise self._error("dataset", f"{path} holds no prompts. Put one on each line.")
        if config.n != "all" and len(prompts) < config.n:
            asked = f"{config.n} asked for" if "n" in config.model_fields_set else f"default of {config.n}"
            problem = f"{name} holds only {len(prompts)} prompts, fewer than the {asked}."
            raise self._error("n", f"{problem} Write `n: {len(prompts)}` or `n: all`.")
        if path is None:
            return PromptSet(LENGTH_MATCHED, prompts)
        return PromptSet(self._file(path).label, prompts, path, failed)

    def _not_found(self, name: str) -> str:
        written = Path(name.replace("\\", "/"))
        problem = f"there is no file {name!r} in {' or in '.join(map(str, self._folders))}"
        if not written.suffix:
            hint = suggestion(name, BUILT_IN_DATASETS)
            return f"{problem}, and no built-in dataset of that name. {hint} Save a hub dataset as JSONL first."
        folders = filter(os.path.isdir, (base / written.parent for base in self._folders))
        others = [path.name for folder in folders for path in itertools.islice(folder.glob("*.jsonl"), 20)]
        return f"{problem}. {suggestion(written.name, others) if others else 'Check the path.'}"

    def _error(self, key: str, problem: str) -> InputError:
        return InputError(self._config_path, place_in(self._config_path, [key]), problem)


def sha256_of(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, sort_keys=True).encode() + b"\n")
    return digest.hexdigest()


def fingerprint(prompts: Sequence[Prompt], config: ModelConfig, due_s: Sequence[float] | None) -> str:
    """A hash of the work: what is asked, when, and how long the replies are. Never of what does it.

    What is not in use adds nothing to it, so that a new setting leaves stored fingerprints valid.
    """
    asked = (
        [
            list(prompt.messages) or prompt.text or prompt.outline,
            prompt.max_new_tokens,
            *filter(None, [prompt.fields, prompt.timing.delay_s]),
        ]
        for prompt in prompts
    )
    return sha256_of(itertools.chain([[config.ignore_eos, config.context_length]], asked, _load(config, due_s)))


def recipe(config: ModelConfig) -> str | None:
    """A hash of what synthetic prompts are made from. Their text also depends on the model's tokenizer."""
    if not config.synthetic:
        return None
    lengths = [config.n, config.synthetic.input_len, config.max_new_tokens, config.context_length]
    spread = filter(None, [config.synthetic.range_ratio])
    return sha256_of([config.random_seed, *lengths, config.chat, config.ignore_eos, *spread, *_load(config, None)])


def _load(config: ModelConfig, due_s: Sequence[float] | None) -> list[object]:
    if config.concurrency == MAX:
        return [MAX]
    if config.request_rate:
        return [[config.request_rate, config.burstiness, config.random_seed]]
    return [[round(at_s, 4) for at_s in due_s]] if due_s else []
