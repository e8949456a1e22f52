"""Requests to an OpenAI-compatible server."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pytest_energybench import garbage
from pytest_energybench.clock import now_s
from pytest_energybench.errors import MissingExtraError
from pytest_energybench.measure.work import MeterTap
from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.engines.http_stream import BrokenResponseError, Poster
from pytest_energybench.models.engines.server_address import Address
from pytest_energybench.models.engines.server_reply import ReplyReader, ServerError
from pytest_energybench.models.engines.traffic import Traffic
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
    429: "Lower the concurrency or the request_rate.",
}
_TAP_EVERY_S = 0.02
_QUERY_TIMEOUT_S = 5.0
_NO_SUCH_PAGE = (404, 405, 501)
_VERSIONS = {"version": "version", "props": "build_info", "server_info": "version", "get_server_info": "version"}
"""Where vLLM, llama.cpp and SGLang give their versions: a path, and a key of its JSON."""


class Manner(NamedTuple):
    """How the requests of one pass are made."""

    salt: str | None = None
    """They may share the server's prompt cache with others that have this salt. None asks for no cache."""
    refuses_hits: bool = False
    is_greedy: bool = False
    """Whatever the config's `extra_body` says."""


def _plain_http(address: Address) -> httpx.Client:
    """For the requests that are not measured. With no proxy, as the server is on this machine."""
    verify = address.url.startswith("https")  # loading the certificates is slow
    return httpx.Client(
        headers=address.headers, params=address.query, trust_env=False, verify=verify, timeout=_QUERY_TIMEOUT_S
    )


def is_ready(address: Address) -> bool:
    """By /health, or else by the list of models. A server that is loading gives 503, or does not listen yet."""
    with contextlib.suppress(httpx.HTTPError), _plain_http(address) as http:
        status = http.get(f"{address.root}/health").status_code
        if status in _NO_SUCH_PAGE:
            status = http.get(f"{address.url}/models").status_code
        return status in _NO_SUCH_PAGE or not httpx.codes.is_server_error(status)
    return False


class Client:
    def __init__(self, address: Address, config: ModelConfig, tap: MeterTap) -> None:
        self.model = config.model
        self.extensions = [*_AGAINST_CACHING, *_WAYS_TO_HOLD_LENGTH[: config.ignore_eos]]
        self.chat_only = False
        self._address, self._config, self._tap = address, config, tap
        self._has_negotiated = False
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        tls = httpx.create_ssl_context(trust_env=False) if address.url.startswith("https") else None
        self._poster, self._http = Poster(address, tls), _plain_http(address)

    def close(self) -> None:
        self._runner.close()
        self._http.close()

    def served_models(self) -> list[dict[str, Any]]:
        """The models that the server lists. Empty where the server does not say."""
        with self._explained():
            response = self._http.get(f"{self._address.url}/models", timeout=self._config.timeout)
        try:
            return [model for model in response.json()["data"] if isinstance(model, dict)]
        except (ValueError, KeyError, TypeError):
            return []

    def version(self) -> str | None:
        """The server's own, or else what its HTTP header says."""
        header = None
        for path, key in _VERSIONS.items():
            with contextlib.suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
                response = self._http.get(f"{self._address.root}/{path}")
                header = header or response.headers.get("server")
                if response.is_success and isinstance(version := response.json()[key], str):
                    return self._address.scrubbed(version)[:_MAX_ERROR_CHARACTERS]
        return header

    def complete(self, prompts: Sequence[Prompt], traffic: Traffic, manner: Manner) -> list[Reply]:
        """Replies in the order of the prompts. The first call learns what the server accepts, if it refuses."""
        try:
            return self._runner.run(self._all(prompts, traffic, manner))
        except ServerError as error:
            if self._has_negotiated or error.status not in (400, 404, 405, 422):
                raise
            self._runner.run(
                self._negotiate(Prompt("Hello", 1).as_chat() if prompts[0].messages else Prompt("Hello", 1))
            )
            return self._runner.run(self._all(prompts, traffic, manner))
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

    async def _all(self, prompts: Sequence[Prompt], traffic: Traffic, manner: Manner) -> list[Reply]:
        async def read_tap() -> None:
            while self._tap.joules_so_far:
                self._tap.read()
                await asyncio.sleep(_TAP_EVERY_S)

        reading = asyncio.create_task(read_tap())
        try:
            with garbage.collector_paused():  # a full collection would show as the server's latency
                return await traffic.run(prompts, lambda prompt: self._one(prompt, self.extensions, manner))
        finally:
            reading.cancel()

    async def _one(self, prompt: Prompt, extensions: Sequence[str], manner: Manner | None = None) -> Reply:
        prompt, manner = prompt.as_chat() if self.chat_only else prompt, manner or Manner()
        endpoint = "chat/completions" if prompt.messages else "completions"
        body, reader = self._body(prompt, extensions, manner), ReplyReader(sent_s=now_s())
        with self._explained():
            async with asyncio.timeout(self._config.timeout):
                status, refusal = await self._poster.post(endpoint, body, reader.feed)
            if not httpx.codes.is_success(status):
                raise ServerError(f"answered {status}: {refusal.decode(errors='replace').strip()}", status)
            reply = reader.finish(now_s())
            if manner.refuses_hits and reply.cached_tokens:
                raise ServerError(
                    f"took {reply.cached_tokens} prompt tokens from its prompt cache, so their energy would be "
                    "missing. Start it with the cache off: --no-enable-prefix-caching in vLLM, --disable-radix-cache "
                    "in SGLang, enable_block_reuse: false in TensorRT-LLM. Or set `prefix_cache: true`."
                )
            return reply

    def _body(self, prompt: Prompt, extensions: Sequence[str], manner: Manner) -> bytes:
        cached = {"cache_prompt": True, "cache_salt": manner.salt} if manner.salt else {}
        body = {
            "model": self.model,
            **({"messages": prompt.messages} if prompt.messages else {"prompt": prompt.text}),
            "max_tokens": prompt.max_new_tokens,
            "temperature": 0,
            "stream": True,
            **({"stream_options": {"include_usage": True}} if self._config.extra_body.get("stream", True) else {}),
            **{name: cached.get(name) or _EXTENSIONS[name](prompt.max_new_tokens) for name in extensions},
            **prompt.fields,
            **self._config.extra_body,
            **({"temperature": 0} if manner.is_greedy else {}),
        }
        return json.dumps({key: value for key, value in body.items() if value is not None}, default=str).encode()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Every fault of one request becomes a message that names the server and holds no secret."""
        status, hint = None, "Check that it is running, and see its log."
        try:
            yield
            return
        except (TimeoutError, httpx.TimeoutException):
            problem, hint = f"timed out after {self._config.timeout:g} s.", "See its log, or raise `timeout`."
        except (httpx.ConnectError, OSError) as error:
            problem, hint = f"cannot be reached: {error}.", "Start it and wait until it is ready, or correct base_url."
            if getattr(error, "errno", None) == errno.EMFILE:
                hint = "Each request in flight needs one. Raise `ulimit -n`, or lower the load."
        except (httpx.HTTPError, BrokenResponseError) as error:
            problem = f"cut the connection before the reply's end: {error}."
        except ServerError as error:
            problem, status = str(error), error.status
            hint = "" if status is None else _HINTS.get(status, "See its log.")
            if error.is_too_long:
                hint = "Set context_length to the server's, and long prompts are cut to fit."
        problem = self._address.scrubbed(problem)[:_MAX_ERROR_CHARACTERS]
        raise ServerError(f"The server at {self._address.shown_url} {problem}\n{hint}".strip(), status) from None
