"""From a config's `dataset` to its prompts."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats.validation import place_in
from pytest_energybench.models.formats import aienergyscore
from pytest_energybench.models.formats.model_config import BUILT_IN_DATASETS, ModelConfig
from pytest_energybench.models.formats.prompts import Prompt, read_prompts
from pytest_energybench.models.formats.server_command import PORT, Command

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

    @property
    def is_timed_trace(self) -> bool:
        return bool(self.prompts and self.prompts[0].outline and self.prompts[0].timing.timestamp is not None)


class Selector:
    """Finds and reads what one config file refers to. Its sweep points share what was read."""

    def __init__(self, config_path: Path, working_directory: Path) -> None:
        self._config_path = config_path
        self._folders = list(dict.fromkeys([working_directory, config_path.parent]))
        self._read: dict[tuple[object, ...], PromptSet] = {}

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
        if config.replay_speed != 1 and not config.replay:
            raise self._error("replay_speed", "nothing is replayed, so it would do nothing. Add `replay: true`.")
        if config.replay and not selection.path:
            raise self._error(
                "replay", "these prompts have no timestamps. Name a file in `dataset`, or a request_rate."
            )
        return config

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
        source: Iterable[Prompt]
        if name == "aienergyscore":
            path, source = None, (Prompt(text, config.max_new_tokens) for text in aienergyscore.built_in_texts())
        else:
            path = self._find(name)
            if path is None:
                raise self._error("dataset", self._not_found(name))
            source = read_prompts(path, config.max_new_tokens)
        prompts = list(itertools.islice(source, None if config.n == "all" else min(config.n, sys.maxsize)))
        if not prompts:
            raise self._error("dataset", f"{path} holds no prompts. Put one on each line.")
        if config.n != "all" and len(prompts) < config.n:
            asked = f"{config.n} asked for" if "n" in config.model_fields_set else f"default of {config.n}"
            problem = f"{name} holds only {len(prompts)} prompts, fewer than the {asked}."
            raise self._error("n", f"{problem} Write `n: {len(prompts)}` or `n: all`.")
        if path is None:
            return PromptSet(LENGTH_MATCHED, prompts)
        return PromptSet(ORIGINAL if aienergyscore.is_original(path) else path.name, prompts, path)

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

    Each later addition is left out where it is not used, so that earlier fingerprints stand.
    """
    asked = (
        [
            prompt.messages or prompt.text or prompt.outline,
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
    if config.request_rate:
        return [[config.request_rate, config.burstiness, config.random_seed]]
    return [[round(at_s, 4) for at_s in due_s]] if due_s else []
