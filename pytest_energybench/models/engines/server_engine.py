"""Generation by an OpenAI-compatible server on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.formats.privacy import shown_name
from pytest_energybench.formats.text import read_json
from pytest_energybench.models.engines import load_checks
from pytest_energybench.models.engines.base import Engine, Pass, Reply
from pytest_energybench.models.engines.prefix_cache import OPENING_TOKENS, PrefixCache
from pytest_energybench.models.engines.pretrained import Tokenizer, context_length_in
from pytest_energybench.models.engines.server_address import Address
from pytest_energybench.models.engines.server_client import Client, Manner
from pytest_energybench.models.engines.server_reply import ServerError
from pytest_energybench.models.engines.traffic import Traffic
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompts import Prompt
from pytest_energybench.models.lengths import CountTokens

_OPEN_LOOP_WARM_UP = 8
_FIELDS_OF_LENGTH = {"max_tokens", "max_completion_tokens", "min_tokens", "generation_config"}


class ServerEngine(Engine):
    def __init__(self, config: ModelConfig, address: Address, pid: int | None, due_s: Sequence[float] | None) -> None:
        """`pid` is the server's, if it is known. `due_s` is when an open loop sends each prompt."""
        super().__init__(config)
        self.pid, self._traffic = pid, Traffic(config.most_in_flight, due_s)
        self._client = Client(address, config, self.tap)
        self._cache: PrefixCache | None = None
        try:
            served = self._served_model()
        except BaseException:
            self.close()
            raise
        self._folder = _local_folder(str(served.get("root") or self._client.model))
        if self.context_length is None:
            self.context_length = _context_length(served, self._folder)
        self.details |= {"model": shown_name(str(self._client.model)), "base_url": address.shown_url}
        self.details |= {"concurrency": config.most_in_flight} if config.most_in_flight else {}
        self.versions |= {"server": version} if (version := self._client.version()) else {}
        self.gives_plain_replies = config.extra_body.get("temperature", 0) == 0

    def _served_model(self) -> dict[str, Any]:
        models = self._client.served_models()
        if self._client.model is None:
            if len(models) != 1:
                raise EnergybenchError(f"The server lists {len(models)} models. Name the one to measure in `model`.")
            self._client.model = models[0].get("id")
        return next((model for model in models if model.get("id") == self._client.model), {})

    def close(self) -> None:
        self._client.close()

    def warm_up_size(self, prompts: int) -> int:
        return self.config.most_in_flight or _OPEN_LOOP_WARM_UP

    def counter(self) -> CountTokens:
        return self._tokenizer.count if self._tokenizer else self._count_by_asking

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        if self.config.tokenizer:
            return Tokenizer(self.config.tokenizer)
        if self._folder:
            with contextlib.suppress(EnergybenchError):
                return Tokenizer(str(self._folder), trust_remote_code=False)
        return None

    def _count_by_asking(self, prompt: Prompt) -> int:
        try:
            [reply] = self._client.complete([dataclasses.replace(prompt, max_new_tokens=1)], Traffic(1), Manner())
        except ServerError as error:
            if error.is_too_long and self.context_length:
                return sys.maxsize
            raise
        if reply.input_tokens is None:
            raise EnergybenchError(
                "The server's usage has no prompt_tokens, so prompts cannot be sized. Set `tokenizer`."
            )
        return reply.input_tokens

    def room(self, max_new_tokens: int) -> int | None:
        return super().room(max_new_tokens + OPENING_TOKENS * self.config.prefix_cache)

    def prepare(self, prompts: Sequence[Prompt], *, warm_up: bool = False) -> Pass:
        traffic = self._closed_loop(prompts) if warm_up else self._traffic
        if not self.config.prefix_cache:
            return lambda: self._client.complete(prompts, traffic, Manner(refuses_hits=not warm_up))
        cache = self._cache = self._cache or PrefixCache(self._client, max(prompts, key=lambda one: len(one.text)))
        self.gives_plain_replies &= not cache.needs_opening
        return lambda: cache.complete(prompts, traffic)

    def plain_replies(self, prompts: Sequence[Prompt]) -> list[Reply]:
        return self._client.complete(prompts, self._closed_loop(prompts), Manner(is_greedy=True))

    def _closed_loop(self, prompts: Sequence[Prompt]) -> Traffic:
        return Traffic(self.warm_up_size(len(prompts)))

    def steady_span(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> tuple[float, float] | None:
        return self._traffic.steady_span(prompts, replies)

    def why_no_phases(self, prompts: Sequence[Prompt]) -> str | None:
        if self.config.is_open_loop or min(self.config.concurrency, len(prompts)) > 1:
            return "requests overlap"
        if any(prompt.timing.session for prompt in prompts):
            return "requests follow each other's replies"
        fixed = _FIELDS_OF_LENGTH & set(self.config.extra_body)
        return f"extra_body sets {min(fixed)}" if fixed else None

    def review(self, prompts: Sequence[Prompt], replies: Sequence[Reply], busy_share: float) -> list[Fault | str]:
        self.details["request_fields"] = list(self._client.extensions)
        if self._client.chat_only:
            self.notes.append("The server has no /completions, so each prompt went as a user's message.")
        if self._cache:
            self._review_cache(self._cache, replies)
        elif not {"cache_prompt", "cache_salt"} & set(self._client.extensions):
            self.notes.append("The server has no field that turns its prompt cache off, and reported no hits.")
        self.details["client_busy_share"] = busy_share
        remarks: list[Fault | str] = list(load_checks.of_the_client(replies, busy_share))
        if self.config.is_open_loop or self.config.concurrency > 1:
            share = load_checks.ramp_and_drain_share(replies, self.steady_span(prompts, replies))
            self.details["ramp_and_drain_share"] = share
            remarks += load_checks.of_the_load(self.config, replies, share)
        return remarks

    def _review_cache(self, cache: PrefixCache, replies: Sequence[Reply]) -> None:
        if cache.needs_opening:
            self.notes.append(
                "The server was not seen to honour cache_salt, so a few new words open each pass's prompts, which "
                "keeps it from using the last pass's cache."
            )
        is_reported = cache.reports_hits or any(reply.cached_tokens is not None for reply in replies)
        if is_reported and (input_tokens := sum(reply.input_tokens or 0 for reply in replies)):
            self.details["prefix_cache_hit_rate"] = sum(reply.cached_tokens or 0 for reply in replies) / input_tokens
        else:
            self.notes.append(
                "The server reports no cache hits, so their rate is not known. vLLM does with "
                "--enable-prompt-tokens-details, and SGLang with --enable-cache-report."
            )


def _local_folder(model: str) -> Path | None:
    """The folder of the served model, if it is here.

    The server is on this machine, so its model's files often are too. Nothing is downloaded.
    """
    with contextlib.suppress(ImportError, ValueError, OSError):
        if (Path(model) / "config.json").is_file():
            return Path(model)
        import huggingface_hub

        if isinstance(cached := huggingface_hub.try_to_load_from_cache(model, "config.json"), str):
            return Path(cached).parent
    return None


def _context_length(served: dict[str, Any], folder: Path | None) -> int | None:
    with contextlib.suppress(EnergybenchError, AttributeError):
        length = served.get("max_model_len") or (served.get("meta") or {}).get("n_ctx")  # the second is llama.cpp's
        if isinstance(length, int) and length > 0:
            return length
        return context_length_in(read_json(folder / "config.json")) if folder else None
    return None
