"""Whether a file is a model config, judged by its keys. A broken or misspelt one counts, so that it is reported."""

from __future__ import annotations

import contextlib
import difflib
import re
from pathlib import Path

from pytest_energybench.errors import InputError
from pytest_energybench.formats.json_keys import top_level_keys
from pytest_energybench.formats.text import MAX_CONFIG_BYTES, head, read_document
from pytest_energybench.models.formats.model_config import ModelConfigFile
from pytest_energybench.models.formats.other_forms import nested_settings

_KNOWN = [field.alias or name for name, field in ModelConfigFile.model_fields.items()]
_ESSENTIAL = {"model", "dataset", "sweep", "base_url"}
_TELLING = {"n", "max_new_tokens", "sweep", "base_url", "synthetic"}
_OF_TRAINING = {"dataset", "batch_size"}
_OURS_ALONE = {"ignore_eos", "split_phases", "context_length", "concurrency", "api_key_env", "fail", "budget"}
_OURS_ALONE |= {"request_rate", "burstiness", "slo", "prefix_cache", "replay_speed"}
_OF_ANY_PROGRAM = {"server", "compile", "generate", "quality", "replay"}
_SAY_NOTHING = {"name", "description", "$schema"}
_MATCHED_SHARE, _LIKELY_SHARE = 0.5, 0.7  # of a file's keys that must be a config's; otherwise all must
_MISSPELT_SIMILARITY = 0.75
_KEY = re.compile(r"""(?:^|[{,\r])[ \t\[]*["'“”‘’]?([\w$]+)["'“”‘’]?\s*[:=\]]""", re.MULTILINE)  # noqa: RUF001


def is_model_config(path: Path, *, named: bool, matched: bool) -> bool:
    """Whether the file is a model config.

    The more plainly the user pointed at the file, the less it takes: `named` on the command line or as *.energy.*,
    `matched` by the globs of configs, or neither, as any JSON file that pytest walks past.
    """
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return False
    if suffix != ".json" and path.stem.lower().endswith(".energy"):
        return True
    keys = set(_KEY.findall(text := head(path)))
    # Other JSON lives among the datasets too, and elsewhere a training config has a model and a dataset.
    is_likely = matched or bool(_TELLING & {key.lower() for key in keys}) or "aienergyscore" in text
    if matched and {"model", "n_prompts"} <= keys and suffix != ".json":
        return True
    has_a_sign = (
        named
        or is_likely
        or _OURS_ALONE & keys
        or re.search(r'\.jsonl|synthetic|\{port}|"(openai|transformers)"', text)
    )
    if {"server", "command"} <= keys and "{port}" in text and "server" in _outer_keys(text, suffix):
        return True
    may_be_nested = "model" in keys and (named or matched or "task" in keys)
    if may_be_nested and _has_nested_settings(path, anywhere=named or (matched and suffix != ".json")):
        return True
    is_in_doubt = suffix != ".json" or (_OF_TRAINING | _OF_ANY_PROGRAM) & {key.lower() for key in keys}
    if is_in_doubt and not has_a_sign:
        return False
    matched = matched and suffix != ".json"
    least_share = _MATCHED_SHARE if matched else _LIKELY_SHARE if is_likely else 1.0
    if not (named or matched or {key.lower() for key in keys} & {*_ESSENTIAL, "max_new_tokens"}):
        return False

    def are_a_configs(keys: set[str]) -> bool:
        return _are_a_configs(keys, named, matched, least_share)

    try:
        if path.stat().st_size <= MAX_CONFIG_BYTES:
            data = read_document(path)
            return isinstance(data, dict) and are_a_configs(set(map(str, data)))
        if suffix == ".json" and not named:
            return False
    except (InputError, OSError):
        keys -= {"synthetic", "input_len", "output_len", "seed"}
    # The keys inside `options` could outnumber ours, but a fault may also hide which keys are inside.
    return are_a_configs(_outer_keys(text, suffix)) or are_a_configs(keys)


def _has_nested_settings(path: Path, anywhere: bool) -> bool:
    with contextlib.suppress(InputError, OSError):
        if path.stat().st_size <= MAX_CONFIG_BYTES and isinstance(data := read_document(path), dict | list):
            return "machine_info" not in data and nested_settings(data, anywhere) is not None  # or it is a saved run
    return False


def _outer_keys(text: str, suffix: str) -> set[str]:
    if suffix == ".json":
        return top_level_keys(text) if text.lstrip().startswith("{") else set()
    if suffix != ".toml":
        return set(re.findall(r"(?m)^([\w$]+) *:", text))
    before_tables, *tables = re.split(r"(?m)^\[+(\w+)", text)
    return {*re.findall(r"(?m)^(\w++)[\w. ]*+=", before_tables), *tables[::2]}


def _are_a_configs(keys: set[str], named: bool, matched: bool, least_share: float) -> bool:
    keys = {key.lower() for key in keys} - _SAY_NOTHING
    if len(keys) > 4 * len(_KNOWN):
        return False
    meant = [near for key in keys for near in difflib.get_close_matches(key, _KNOWN, 1, _MISSPELT_SIMILARITY)]
    if named:
        return bool(meant)
    if matched and keys & {"server", "model", "base_url"} and keys & {"n", "max_new_tokens", *_OURS_ALONE}:
        return True
    if matched and len(keys & (_ESSENTIAL | _TELLING)) > 2:  # however many keys another tool has added
        return True
    if not (_ESSENTIAL & set(meant) or {"n", "max_new_tokens"} <= set(meant)):
        return matched and len(meant) > len(keys) / 2
    return len(meant) >= len(keys) * least_share
