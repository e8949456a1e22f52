"""The settings of transformers' `generate`. One that would be ignored is refused."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.models.formats.model_config import ModelConfig

_ALSO_THE_MODELS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("output_attentions", "output_hidden_states"),
}
_SET_OTHERWISE = {
    **dict.fromkeys(("max_new_tokens", "max_length"), "Set the config's max_new_tokens instead."),
    **dict.fromkeys(("min_new_tokens", "min_length", "max_time"), "The config's ignore_eos decides when replies end."),
    **dict.fromkeys(("eos_token_id", "pad_token_id"), "Move it to `options`."),
    **dict.fromkeys(("num_return_sequences", "return_dict_in_generate"), "One plain reply is measured. Remove it."),
    **dict.fromkeys(("compile_config", "disable_compile"), "Set the config's `compile` instead."),
}


def _known(transformers: ModuleType) -> list[str]:
    return [name for name in vars(transformers.GenerationConfig()) if not name.startswith(("_", "transformers"))]


def refuse_generation_options(transformers: ModuleType, options: Mapping[str, Any]) -> None:
    for name in sorted(set(options) & set(_known(transformers)) - _ALSO_THE_MODELS):
        way_out = _SET_OTHERWISE.get(name) or f"Write `generate: {{{name}: ...}}` instead."
        raise EnergybenchError(f"options.{name} would have no effect: it is a setting of generate. {way_out}")


def generation_settings(transformers: ModuleType, config: ModelConfig) -> dict[str, Any]:
    """The config's arguments of `generate`."""
    settings, known = dict(config.generate), _known(transformers)
    for name in settings:
        if name in _SET_OTHERWISE:
            raise EnergybenchError(f"generate.{name} cannot be set. {_SET_OTHERWISE[name]}")
        if name not in known:
            raise EnergybenchError(f"generate.{name} is no setting of transformers'. {suggestion(name, known)}")
    if config.compile:
        compiling = transformers.CompileConfig()
        compiling._compile_all_devices = True  # otherwise it compiles only for accelerators
        settings = {"cache_implementation": "static", "compile_config": compiling} | settings
    try:
        transformers.GenerationConfig(**settings).validate(strict=True)
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).partition("If you're using a pretrained")[0].split())
        raise EnergybenchError(f"`generate` has a setting that is wrong or would have no effect: {cause}") from None
    return settings
