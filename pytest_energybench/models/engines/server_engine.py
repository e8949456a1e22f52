"""Generation by an OpenAI-compatible server on this machine."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.formats.privacy import shown_name
from pytest_energybench.formats.text import read_json
from pytest_energybench.models import conversations
from pytest_energybench.models.engines import load_checks
from pytest_energybench.models.engines.base import Engine, Pass, Reply
from pytest_energybench.models.engines.pretrained import Tokenizer, context_length_in
from pytest_energybench.models.engines.prompt_cache import OPENING_TOKENS, PromptCache, new_opening
from pytest_energybench.models.engines.server_address import Address
from pytest_energybench.models.engines.server_client import Client, RequestOptions
from pytest_energybench.models.engines.server_reply import ServerError
from pytest_energybench.models.engines.traffic import Sender, Traffic
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt, shortest_prompt
from pytest_energybench.models.lengths import CountTokens

_OPEN_LOOP_WARM_UP = 8
_FIELDS_OF_LENGTH = {"max_tokens", "max_completion_tokens", "min_tokens", "generation_config"}
_SAMPLE_CHARACTERS = 4000  # of a prompt that tests the cache: more than a block of any
_NEAR_THE_END_TOKENS = 16
_MOST_RESERVED_SHARE = 0.5


class ServerEngine(Engine):
    def __init__(self, config: ModelConfig, address: Address, pid: int | None, is_measured: bool) -> None:
        """`pid` is the server's, if it is known. Only if the work `is_measured` are the server's habits tested."""
        super().__init__(config)
        self.pid, self._is_measured = pid, is_measured
        self._traffic = Traffic(config.most_in_flight or 1)
        self._client = Client(address, config, self.tap)
        self._cache: PromptCache | None = None
        self._reserved_tokens = 0
        """Of the context, which the server keeps for itself."""
        self._uncut_tokens = sys.maxsize
        """The longest prompt that the server was seen to take whole."""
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
        self.is_greedy = config.extra_body.get("temperature", 0) == 0

    def _served_model(self) -> dict[str, Any]:
        models = self._client.served_models()
        if self._client.model is None:
            if len(models) != 1:
                raise EnergybenchError(f"The server lists {len(models)} models. Name the one to measure in `model`.")
            self._client.model = models[0].get("id")
        return next((model for model in models if model.get("id") == self._client.model), {})

    def close(self) -> None:
        self._client.close()

    def under_load(self, config: ModelConfig, due_s: Sequence[float] | None) -> Self:
        """The same server and prompts under this config's load. `due_s` is when an open loop sends each prompt."""
        loaded = copy.copy(self)
        loaded.config, loaded._traffic = config, Traffic(config.most_in_flight, due_s)
        loaded.details, loaded.notes = dict(self.details), list(self.notes)
        return loaded

    def warm_up_size(self, prompts: int) -> int:
        return self.config.most_in_flight or min(_OPEN_LOOP_WARM_UP, len(self._traffic.due_s or [0]))

    def counter(self) -> CountTokens:
        tokenizer = self._tokenizer
        return lambda prompt: tokenizer.count(prompt) if tokenizer and not prompt.has_media else self._ask_count(prompt)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        if self.config.tokenizer:
            return Tokenizer(self.config.tokenizer)
        if self._folder:
            with contextlib.suppress(EnergybenchError):
                return Tokenizer(str(self._folder), trust_remote_code=False)
        return None

    def _ask_count(self, prompt: Prompt) -> int:
        reply = self._reply_if_it_fits(dataclasses.replace(prompt, max_new_tokens=1))
        if reply and reply.input_tokens is None:
            raise EnergybenchError(
                "The server's usage has no prompt_tokens, so prompts cannot be sized. Set `tokenizer`."
            )
        return reply.input_tokens or 0 if reply else sys.maxsize

    def _reply_if_it_fits(self, prompt: Prompt) -> Reply | None:
        try:
            return self._client.ask(prompt)
        except ServerError as error:
            if error.is_too_long and self.context_length:
                return None
            raise

    def room(self, max_new_tokens: int) -> int | None:
        opening_tokens = OPENING_TOKENS if self.alters_prompts or self.config.prefix_cache else 0
        return super().room(max_new_tokens + opening_tokens + self._reserved_tokens)

    def written(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """The prompts, fitted to as much of its context as the server turns out to give."""
        prompts = list(conversations.with_earlier_lengths(prompts))
        if not self._is_measured:
            return super().written(prompts)
        self._test_the_cache(prompts)
        written = super().written(prompts)
        while self.context_length and self.fullest and not self._takes(self.fullest.prompt, self.context_length):
            self._reserved_tokens = max(1, 2 * self._reserved_tokens)
            if self._reserved_tokens > _MOST_RESERVED_SHARE * self.context_length:
                raise EnergybenchError(
                    f"The server refuses prompts that fit half of a context of {self.context_length:,} tokens. "
                    "Lower context_length to what it takes."
                )
            written = super().written(prompts)
        self._require_uncut(max(map(conversations.with_stand_ins, written), key=_size_in_bytes))
        return written

    def fit(self, prompt: Prompt, spoken_for: int = 0) -> Prompt:
        """A turn of a conversation leaves room for the replies that will be filled in."""
        if (room := self.room(prompt.max_new_tokens)) is None or not conversations.blanks_in(prompt):
            return super().fit(prompt)
        shortened = conversations.without_oldest_turns(
            prompt, lambda turn, tokens: self.fits(turn, room - tokens), room
        )
        prompts_cut, fitted = self.prompts_cut, super().fit(shortened, conversations.blank_tokens(shortened))
        self.prompts_cut = prompts_cut + (fitted is not prompt)
        return fitted

    def _test_the_cache(self, prompts: Sequence[Prompt]) -> None:
        """The sample is long enough to be cached, and short enough to be taken whole."""
        longest = max(prompts, key=lambda one: one.outline.input_len if one.outline else len(one.text))
        most_characters = min(_SAMPLE_CHARACTERS, (self.context_length or sys.maxsize) // 2)
        text = " a" * longest.outline.input_len if longest.outline else longest.text
        sample = Prompt(text[:most_characters].strip() or "a", 1)
        is_chat = longest.messages or self.config.chat
        self._cache = PromptCache(self._client, sample.as_chat() if is_chat else sample, self.config.prefix_cache)
        self.alters_prompts = self._cache.needs_opening

    def _takes(self, prompt: Prompt, context_length: int) -> bool:
        """Whether the server gives a request its whole reply. SGLang keeps a part of the context that it lists."""
        prompt = conversations.with_stand_ins(prompt)
        reply = self._reply_if_it_fits(prompt.opened_with(new_opening()) if self.alters_prompts else prompt)
        if reply is None:
            return False
        is_short = self.config.ignore_eos and reply.output_tokens < prompt.max_new_tokens
        tokens = (reply.input_tokens or 0) + reply.output_tokens
        return not (is_short and tokens > context_length - _NEAR_THE_END_TOKENS)

    def _require_uncut(self, prompt: Prompt) -> None:
        """Raise if the server cuts this prompt in silence, as Ollama does. More words would then add no tokens."""

        def counts(prompt: Prompt) -> tuple[int, int]:
            prompt = dataclasses.replace(prompt, max_new_tokens=1)
            first_turn = next((at for at, one in enumerate(prompt.messages) if one["role"] != "system"), 0)
            plain = self._client.ask(prompt)
            try:
                longer = self._client.ask(prompt.opened_with(new_opening(), first_turn))
            except ServerError as error:
                if not error.is_too_long:
                    raise
                return plain.input_tokens or 0, sys.maxsize
            return plain.input_tokens or 0, longer.input_tokens or 0

        tokens, with_more = counts(prompt)
        self._uncut_tokens = tokens
        # A server whose counts do not grow even for a short prompt says nothing by them.
        if with_more <= tokens and operator.lt(*counts(shortest_prompt(is_chat=False))):
            raise EnergybenchError(
                f"The server cuts a long prompt to {tokens:,} tokens without saying so, so it would do less work than "
                f"was asked. Raise its context (num_ctx in Ollama), or set `context_length: {tokens}` to have the "
                "prompts cut here."
            )

    def prepare(self, prompts: Sequence[Prompt], *, warm_up: bool = False) -> Pass:
        if not warm_up:
            return lambda: self.complete(prompts, self._traffic)
        alone = list(map(conversations.with_stand_ins, prompts))  # the turns before them are not sent
        return lambda: self.complete(alone, self._closed_loop(alone), is_measured=False)

    def complete(self, prompts: Sequence[Prompt], traffic: Sender, is_measured: bool = True) -> list[Reply]:
        if self._cache:
            return self._cache.complete(prompts, traffic, is_measured)
        return self._client.complete(prompts, traffic, RequestOptions())

    def plain_replies(self, prompts: Sequence[Prompt]) -> list[Reply]:
        return self._client.complete(prompts, self._closed_loop(prompts), RequestOptions(is_greedy=True))

    def _closed_loop(self, prompts: Sequence[Prompt]) -> Traffic:
        return Traffic(self.warm_up_size(len(prompts)))

    def steady_span(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> tuple[float, float] | None:
        return self._traffic.steady_span(prompts, replies)

    def why_no_phases(self, prompts: Sequence[Prompt]) -> str | None:
        if self.config.is_open_loop or min(self.config.most_in_flight or 1, len(prompts)) > 1:
            return "requests overlap"
        if any(prompt.timing.session for prompt in prompts):
            return "requests follow each other's replies"
        fixed = _FIELDS_OF_LENGTH & set(self.config.extra_body)
        return f"extra_body sets {min(fixed)}" if fixed else None

    def review(self, prompts: Sequence[Prompt], replies: Sequence[Reply], busy_share: float) -> list[Fault | str]:
        prompt, reply = max(
            zip(prompts, replies, strict=True), key=lambda pair: (pair[1].input_tokens or 0, len(pair[0].messages))
        )
        if (reply.input_tokens or 0) > self._uncut_tokens:  # it has more tokens than the one with the most text
            self._require_uncut(conversations.with_stand_ins(prompt))
        self.details["request_fields"] = list(self._client.extensions)
        if self._client.chat_only:
            self.notes.append("The server has no /completions, so each prompt went as a user's message.")
        if self._reserved_tokens:
            self.notes.append(
                f"The server keeps a part of its context back, so {self._reserved_tokens} tokens of it were left free."
            )
        if self._cache:
            self.notes += self._cache.notes(replies)
            if (hit_rate := self._cache.hit_rate(replies)) is not None:
                self.details["prefix_cache_hit_rate"] = hit_rate
        self.details["client_busy_share"] = busy_share
        remarks: list[Fault | str] = list(filter(None, [load_checks.fault_of_the_client(replies, busy_share)]))
        if self.config.has_overlapping_requests:
            share = load_checks.ramp_and_drain_share(replies, self.steady_span(prompts, replies))
            self.details["ramp_and_drain_share"] = share
            remarks += load_checks.warnings_of_the_load(self.config, replies, share)
        return remarks


def _size_in_bytes(prompt: Prompt) -> int:
    return len(prompt.text.encode())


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
