"""Requests to an OpenAI-compatible server, a set number at a time."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from pytest_energybench.clock import now_s
from pytest_energybench.errors import MissingExtraError
from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.engines.server_address import Address
from pytest_energybench.models.engines.server_reply import ReplyReader, ServerError
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompts import Prompt

try:
    import httpx
except ImportError:
    raise MissingExtraError("The openai backend", "httpx", "server") from None

# Fields outside OpenAI's API, each as a function of the reply's length. A server may refuse any of them.
_EXTENSIONS: dict[str, Callable[[int], Any]] = {
    "cache_prompt": lambda _: False,  # llama.cpp
    "cache_salt": lambda _: secrets.token_hex(16),  # vLLM, SGLang: no two requests share a cache entry
    "ignore_eos": lambda _: True,
    "min_tokens": lambda length: length,
    "generation_config": lambda length: json.dumps({"min_new_tokens": length}),  # transformers serve
}
_AGAINST_CACHING = ("cache_prompt", "cache_salt")
_WAYS_TO_HOLD_LENGTH = ("ignore_eos", "min_tokens", "generation_config")
_MAX_ERROR_CHARACTERS = 600
_HINTS = {
    401: "Put its key in OPENAI_API_KEY, or in the variable that api_key_env names.",
    403: "Check the key in OPENAI_API_KEY, or in the variable that api_key_env names.",
    404: "Check base_url, and that `model` is the name that the server uses.",
    429: "Lower the concurrency.",
}


class Client:
    def __init__(self, address: Address, config: ModelConfig) -> None:
        self.model = config.model
        self.extensions = [*_AGAINST_CACHING, *_WAYS_TO_HOLD_LENGTH[: config.ignore_eos]]
        self.chat_only = False
        self._address, self._config = address, config
        self._has_negotiated = False
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._http = httpx.AsyncClient(
            base_url=address.url,
            headers={"Content-Type": "application/json", **address.headers},
            params=address.query,
            trust_env=False,  # no proxy: the server is on this machine
            timeout=None,  # ours covers a whole request
            # llama.cpp closes connections unannounced, which would fail the next request. A new one is cheap here.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        with self._runner:
            self._runner.run(self._http.aclose())

    def served_models(self) -> list[dict[str, Any]]:
        """The models that the server lists. Empty where the server does not say."""

        async def ask() -> Any:
            async with self._explained():
                return await self._http.get("models")

        try:
            return [model for model in self._runner.run(ask()).json()["data"] if isinstance(model, dict)]
        except (ValueError, KeyError, TypeError):
            return []

    def complete(self, prompts: Sequence[Prompt], *, refuse_cached: bool) -> list[Reply]:
        """Replies in the order of the prompts. The first call learns what the server accepts, if it refuses."""
        try:
            return self._runner.run(self._all(prompts, refuse_cached))
        except ServerError as error:
            if self._has_negotiated or error.status not in (400, 404, 405, 422):
                raise
            self._runner.run(
                self._negotiate(Prompt("Hello", 1).as_chat() if prompts[0].messages else Prompt("Hello", 1))
            )
            return self._runner.run(self._all(prompts, refuse_cached))
        finally:
            self._has_negotiated = True

    async def _negotiate(self, probe: Prompt) -> None:
        async def accepts(name: str) -> bool:
            try:
                await self._one(probe, [name])
            except ServerError as error:
                if error.status not in (400, 422):
                    raise
                return False
            return True

        try:
            await self._one(probe, [])
        except ServerError as error:
            if error.status not in (404, 405) or probe.messages:
                raise
            self.chat_only = True
            await self._one(probe, [])
        self.extensions = [name for name in _AGAINST_CACHING if await accepts(name)]
        for name in _WAYS_TO_HOLD_LENGTH if self._config.ignore_eos else ():
            if await accepts(name):
                self.extensions.append(name)
                break

    async def _all(self, prompts: Sequence[Prompt], refuse_cached: bool) -> list[Reply]:
        waiting, replies = enumerate(prompts), {}

        async def keep_busy() -> None:
            for index, prompt in waiting:
                replies[index] = await self._one(prompt, self.extensions, refuse_cached)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in prompts[: self._config.concurrency]:
                    group.create_task(keep_busy())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [replies[index] for index in range(len(prompts))]

    async def _one(self, prompt: Prompt, extensions: Sequence[str], refuse_cached: bool = False) -> Reply:
        prompt = prompt.as_chat() if self.chat_only else prompt
        endpoint, body = "chat/completions" if prompt.messages else "completions", self._body(prompt, extensions)
        reader = ReplyReader(sent_s=now_s())
        async with self._explained(), self._http.stream("POST", endpoint, content=body) as response:
            if not response.is_success:
                await response.aread()
                raise ServerError(f"answered {response.status_code}: {response.text.strip()}", response.status_code)
            async for data in response.aiter_bytes():
                reader.feed(data, now_s())
            reply = reader.finish(now_s())
            if refuse_cached and reader.cached_tokens:
                raise ServerError(
                    f"took {reader.cached_tokens} prompt tokens from its prompt cache, so their energy would be "
                    "missing. Start it with the cache off: --no-enable-prefix-caching in vLLM, --disable-radix-cache "
                    "in SGLang, enable_block_reuse: false in TensorRT-LLM."
                )
            return reply

    def _body(self, prompt: Prompt, extensions: Sequence[str]) -> str:
        body = {
            "model": self.model,
            **({"messages": prompt.messages} if prompt.messages else {"prompt": prompt.text}),
            "max_tokens": prompt.max_new_tokens,
            "temperature": 0,
            "stream": True,
            **({"stream_options": {"include_usage": True}} if self._config.extra_body.get("stream", True) else {}),
            **{name: _EXTENSIONS[name](prompt.max_new_tokens) for name in extensions},
            **prompt.fields,
            **self._config.extra_body,
        }
        return json.dumps({key: value for key, value in body.items() if value is not None}, default=str)

    @contextlib.asynccontextmanager
    async def _explained(self) -> AsyncIterator[None]:
        """Every fault of one request becomes a message that names the server and holds no secret."""
        status, hint = None, "Check that it is running, and see its log."
        try:
            async with asyncio.timeout(self._config.timeout):
                yield
            return
        except TimeoutError:
            problem, hint = f"timed out after {self._config.timeout:g} s.", "See its log, or raise `timeout`."
        except httpx.ConnectError as error:
            problem, hint = f"cannot be reached: {error}.", "Start it and wait until it is ready, or correct base_url."
        except httpx.HTTPError as error:
            problem = f"cut the connection before the reply's end: {type(error).__name__}: {error}."
        except ServerError as error:
            problem, status = str(error), error.status
            hint = "" if status is None else _HINTS.get(status, "See its log.")
            if error.is_too_long:
                hint = "Set context_length to the server's, and long prompts are cut to fit."
        problem = self._address.scrubbed(problem)[:_MAX_ERROR_CHARACTERS]
        raise ServerError(f"The server at {self._address.url} {problem}\n{hint}".strip(), status) from None
