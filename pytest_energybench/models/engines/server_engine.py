"""Generation by an OpenAI-compatible server on this machine, and the checks that it had the load that was asked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import secrets
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.formats.privacy import shown_name
from pytest_energybench.formats.text import read_json
from pytest_energybench.models.engines.base import Engine, Pass, Reply
from pytest_energybench.models.engines.pretrained import Tokenizer, context_length_in
from pytest_energybench.models.engines.server_address import Address
from pytest_energybench.models.engines.server_client import Client, RequestOptions
from pytest_energybench.models.engines.server_reply import ServerError
from pytest_energybench.models.engines.traffic import Traffic
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompts import Prompt
from pytest_energybench.models.lengths import CountTokens
from pytest_energybench.results.units import readable

_OPEN_LOOP_WARM_UP = 8
_FIELDS_OF_LENGTH = {"max_tokens", "max_completion_tokens", "min_tokens", "generation_config"}

# Each is one token under common tokenizers, with or without a space before it, so every opening is as long.
_WORDS = "the of and to in is it as on be by at or an if do up so we he my no us all out".split()  # noqa: SIM905
_OPENING_WORDS = 5
OPENING_TOKENS = _OPENING_WORDS + 1

_MOST_UNSTEADY_SHARE = 0.25
_MOST_BUSY_SHARE = 0.75
_SHORTEST_JUDGED_S = 0.1  # the system counts a thread's waiting too coarsely for less
_MOST_LATE_S, _MOST_LATE_SHARE = 0.005, 0.1  # both, the second of the wait for a first token
_GROWING_LATENCY = 2.0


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
            [reply] = self._client.complete(
                [dataclasses.replace(prompt, max_new_tokens=1)], Traffic(1), RequestOptions()
            )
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
            return lambda: self._client.complete(prompts, traffic, RequestOptions(refuses_hits=not warm_up))
        cache = self._cache = self._cache or PrefixCache(self._client, max(prompts, key=lambda one: len(one.text)))
        self.gives_plain_replies &= not cache.needs_opening
        return lambda: cache.complete(prompts, traffic)

    def plain_replies(self, prompts: Sequence[Prompt]) -> list[Reply]:
        return self._client.complete(prompts, self._closed_loop(prompts), RequestOptions(is_greedy=True))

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
        remarks: list[Fault | str] = list(_faults_of_the_client(replies, busy_share))
        if self.config.is_open_loop or self.config.concurrency > 1:
            share = _ramp_and_drain_share(replies, self.steady_span(prompts, replies))
            self.details["ramp_and_drain_share"] = share
            remarks += _warnings_of_the_load(self.config, replies, share)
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


class PrefixCache:
    """Lets the requests of a pass share the server's prompt cache, and keeps each pass out of reach of the last.

    Each pass has a new `cache_salt`. Unless the server is seen to honour that, its prompts get a new opening too.
    """

    def __init__(self, client: Client, longest: Prompt) -> None:
        self._client, bare = client, dataclasses.replace(longest, max_new_tokens=1)

        def ask(prompt: Prompt, salt: str | None) -> Reply:
            return client.complete([prompt], Traffic(1), RequestOptions(salt))[0]

        opened, salt = _opened(bare, _new_opening()), secrets.token_hex(16)
        plain, first, again, apart = ask(bare, None), ask(opened, salt), ask(opened, salt), ask(opened, salt[::-1])
        self.reports_hits = again.cached_tokens is not None
        self.needs_opening = not again.cached_tokens or bool(apart.cached_tokens)
        self._opening_tokens = (first.input_tokens or 0) - (plain.input_tokens or 0) if self.needs_opening else 0

    def complete(self, prompts: Sequence[Prompt], traffic: Traffic) -> list[Reply]:
        """The replies, whose counts leave the opening out."""
        if self.needs_opening:
            opening = _new_opening()
            prompts = [_opened(prompt, opening) for prompt in prompts]
        return [
            dataclasses.replace(
                reply,
                input_tokens=reply.input_tokens and reply.input_tokens - self._opening_tokens,
                cached_tokens=reply.cached_tokens and max(0, reply.cached_tokens - self._opening_tokens),
            )
            for reply in self._client.complete(prompts, traffic, RequestOptions(secrets.token_hex(16)))
        ]


def _new_opening() -> str:
    return " ".join(secrets.choice(_WORDS) for _ in range(_OPENING_WORDS)) + "\n"


def _opened(prompt: Prompt, opening: str) -> Prompt:
    first = [{**message, "content": opening + message["content"]} for message in prompt.messages[:1]]
    return dataclasses.replace(prompt, text=opening + prompt.text, messages=(*first, *prompt.messages[1:]))


def _faults_of_the_client(replies: Sequence[Reply], busy_share: float) -> Iterator[Fault]:
    way_out = "Give pytest a core of its own, lower the load, or have the server stream several tokens at a time."
    late_s = statistics.fmean(reply.late_s for reply in replies)
    wait_s = statistics.fmean((reply.first_token_s or reply.done_s) - reply.due_s for reply in replies)
    if busy_share > _MOST_BUSY_SHARE and _pass_s(replies) > _SHORTEST_JUDGED_S:
        text = (
            f"The client was the limit: it was busy for {min(busy_share, 1):.0%} of the pass, so the figures hold time "
            f"in which the server waited for it. {way_out}"
        )
        yield Fault(text, may_pass=True)
    elif late_s > max(_MOST_LATE_S, _MOST_LATE_SHARE * wait_s):
        late = readable(late_s, "s")
        text = f"The client was the limit: it sent requests {late} late on average, which the latencies hold. {way_out}"
        yield Fault(text, may_pass=True)


def _ramp_and_drain_share(replies: Sequence[Reply], steady_span: tuple[float, float] | None) -> float:
    start_s, end_s = steady_span or (0, 0)
    return 1 - (end_s - start_s) / _pass_s(replies)


def _warnings_of_the_load(config: ModelConfig, replies: Sequence[Reply], unsteady_share: float) -> Iterator[str]:
    if unsteady_share <= _MOST_UNSTEADY_SHARE:
        return
    if config.is_open_loop and _queue_grew(replies):
        yield (
            f"The server did not keep up: it answered {len(replies) / _pass_s(replies):.3g} requests a second, and its "
            "queue grew. The latencies depend on n, and the energy is that of a saturated server. Lower the rate."
        )
        return
    load = "load" if config.is_open_loop else f"concurrency of {config.concurrency}"
    yield (
        f"Ramp-up and drain took {unsteady_share:.0%} of the pass, so energy_per_token is not that of a steady {load}. "
        f"Raise n to {max(10 * config.concurrency, 2 * len(replies))} or more."
    )


def _queue_grew(replies: Sequence[Reply]) -> bool:
    waits_s = [(one.first_token_s or one.done_s) - one.due_s for one in sorted(replies, key=lambda one: one.due_s)]
    third = len(waits_s) // 3
    return third > 1 and statistics.median(waits_s[-third:]) > _GROWING_LATENCY * statistics.median(waits_s[:third])


def _pass_s(replies: Sequence[Reply]) -> float:
    return max(reply.done_s for reply in replies) - min(reply.due_s for reply in replies)
