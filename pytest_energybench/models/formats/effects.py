"""Which settings of a config would have no effect, or cannot go together."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.formats.model_config import MAX, MAX_SYNTHETIC_TOKENS, ModelConfig
from pytest_energybench.models.formats.server_command import filled_in, placeholders

_OVERRIDDEN_BY = {"n": "n", "max_new_tokens": "output_len", "random_seed": "seed"}
_UNUSED_BY = {
    "transformers": ("base_url", "concurrency", "api_key_env", "extra_body", "timeout"),
    "openai": ("precision", "batch_size", "device_map"),
}
_ONLY_FOR = {
    "transformers": ("compile", "generate"),
    "openai": ("request_rate", "replay", "server", "prefix_cache"),
}


def unused_keys(config: ModelConfig) -> list[str]:
    """The keys that are set, though this backend has no use for them. They do no harm, so they get a note."""
    unused = [key for key in _UNUSED_BY.get(config.chosen_backend or "", ()) if key in config.model_fields_set]
    return unused + (["options"] if config.chosen_backend == "openai" and config.base_url and config.options else [])


def faults(config: ModelConfig) -> Iterator[tuple[list[str], str]]:
    """What is wrong with one sweep point as a whole, each with the key to blame."""
    if config.backend == "transformers" and not config.model:
        yield ["backend"], "the transformers backend needs a model. Add `model`, with a hub name or a folder."
    if (own := config.synthetic) and (tokens := int(config.n) * own.input_len) > MAX_SYNTHETIC_TOKENS:
        limit = f"the limit is {MAX_SYNTHETIC_TOKENS:,}"
        yield ["dataset"], f"that is {tokens:,} prompt tokens and {limit}. Lower n or input_len."
    for backend, keys in _ONLY_FOR.items():
        for key in keys if config.chosen_backend != backend else ():
            if config[key]:
                yield [key], f"only the {backend} backend has {key}, so here it would do nothing. Remove it."
    if config.burstiness != 1 and not config.request_rate:
        yield ["burstiness"], "it shapes the gaps of a request_rate, and there is none. Add one."
    if config.request_rate and config.replay:
        yield ["replay"], "the timestamps and request_rate each say when to send. Remove one, or use replay_speed."
    if config.searched_key:
        yield from _search_faults(config, config.searched_key)
    if config.server:
        yield from _server_faults(config)


def _search_faults(config: ModelConfig, key: str) -> Iterator[tuple[list[str], str]]:
    if config.chosen_backend != "openai":
        yield (
            [key],
            "only a server's highest load can be searched for. Add `server` or `base_url`, or sweep batch_size.",
        )
    if not config.slo:
        yield (
            [key],
            "max is the highest load within the SLO, and there is none. Add one, as in slo: {ttft_p99: 200 ms}.",
        )
    if config.concurrency == MAX and config.is_open_loop:
        yield ["concurrency"], "beside request_rate or replay it is only a limit, and cannot be searched. Remove one."
    if key in placeholders(config):
        yield (
            [key],
            f"the search has one start of the server, so its command cannot use {{{key}}}. Write a number there.",
        )


def _server_faults(config: ModelConfig) -> Iterator[tuple[list[str], str]]:
    assert config.server is not None
    if config.base_url:
        yield ["base_url"], "`server` starts a server on a port of its own. Remove one of the two."
    try:
        if not filled_in(config).arguments:
            yield ["server"], 'there is no command. Add one, as in command: [vllm, serve, "{model}", --port, "{port}"].'
    except EnergybenchError as error:
        yield ["server", "command"], str(error)
    if "port" not in placeholders(config):
        yield ["server", "command"], 'the server is not told its port. Add "{port}", as in --port, "{port}".'
    for name in config.options:
        if reason := why_no_effect(f"options.{name}", config):
            yield ["options", name], f"options.{name} would do nothing: {reason}"


def why_no_effect(key: str, config: ModelConfig) -> str | None:
    if key.partition(".")[0] in unused_keys(config):
        instead = "concurrency" if config.chosen_backend == "openai" else "batch_size"
        return f"the {config.chosen_backend} backend does not use it. Remove it, or sweep {instead}."
    if config.server and key.startswith("options."):
        used = (f"{name}." for name in placeholders(config))
        if not any(name.startswith(f"{key}.") or f"{key}.".startswith(name) for name in used):
            return f'server.command does not use it. Add "{{{key}}}" to that, or remove it.'
    if (own := config.synthetic) and key in _OVERRIDDEN_BY and getattr(own, _OVERRIDDEN_BY[key]) is not None:
        return f"dataset.synthetic.{_OVERRIDDEN_BY[key]} overrides it. Remove that, or sweep it instead."
    if own and key == "ignore_eos":
        return "synthetic replies are always held to their length. Remove it, or use another dataset."
    return None
