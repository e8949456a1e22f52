"""Requests to an OpenAI-compatible server."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pytest_energybench.errors import EnergybenchError, MissingExtraError
from pytest_energybench.measure.task import MeterTap
from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.engines.server_address import Address
from pytest_energybench.models.engines.server_reply import ReplyReader, ServerError
from pytest_energybench.models.engines.traffic import Sender, Traffic
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt, shortest_prompt
from pytest_energybench.system import garbage
from pytest_energybench.system.clock import now_s

try:
    import aiohttp
except ImportError:
    raise MissingExtraError("The openai backend", "aiohttp", "server") from None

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
    404: "Check base_url, and that `model` is the name that the server uses. A model of another kind, such as an "
    "encoder or a speech model, is measured with the energybench fixture.",
    429: "Lower the concurrency or the request_rate.",
}
_TAP_EVERY_S = 0.02
_QUERY_TIMEOUT_S = 5.0
_SUCCESSES, _SERVER_ERRORS, _NO_SUCH_PAGE = range(200, 300), range(500, 600), (404, 405, 501)
_VERSIONS = {"version": "version", "props": "build_info", "api/version": "version"}
_VERSIONS |= {"server_info": "version", "get_server_info": "version"}
"""Where vLLM, llama.cpp, Ollama and SGLang give their versions: a path, and a key of its JSON."""


class RequestOptions(NamedTuple):
    """How the requests of one pass are made."""

    salt: Callable[[Prompt], str | None] = lambda _: None
    """A request may share the server's prompt cache with others that have its salt. None asks for no cache."""
    opening: Callable[[Prompt], str] | None = None
    """Words to put before a request's prompt."""
    most_hits: int | None = None
    """More tokens than this from the cache are an error."""
    is_greedy: bool = False
    """Whatever the config's `extra_body` says."""


class _Page(NamedTuple):
    status: int
    body: bytes
    server_header: str | None


class _Session:
    """HTTP with one server, in an event loop of its own."""

    def __init__(self, address: Address) -> None:
        self._address, self._runner = address, asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.run = self._runner.run
        self._http = self.run(self._opened())

    async def _opened(self) -> aiohttp.ClientSession:
        """Open the session. It heeds no proxy, as the server is on this machine."""
        return aiohttp.ClientSession(
            # llama.cpp closes connections unannounced, which would fail the next request. A new one is cheap here.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Content-Type": "application/json", **self._address.headers},
            skip_auto_headers=["Accept-Encoding"],  # a server that compresses holds tokens back
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    def close(self) -> None:
        self.run(self._http.close())
        self._runner.close()

    def get(self, url: str, timeout_s: float = _QUERY_TIMEOUT_S) -> _Page:
        async def page() -> _Page:
            async with asyncio.timeout(timeout_s), self._request("GET", url) as response:
                return _Page(response.status, await response.read(), response.headers.get("server"))

        return self.run(page())

    async def post(self, endpoint: str, body: bytes, reader: ReplyReader) -> None:
        """Feed the reader each part of the answer as it comes. Raises ServerError for a refusal."""
        async with self._request("POST", f"{self._address.url}/{endpoint}", body) as response:
            if response.status not in _SUCCESSES:
                refusal = (await response.read()).decode(errors="replace").strip()
                raise ServerError(f"answered {response.status}: {refusal}", response.status)
            while data := await response.content.readany():
                reader.feed(data, now_s())

    def _request(
        self, method: str, url: str, body: bytes | None = None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """A redirect is not followed, since it could lead the prompts to another machine."""
        return self._http.request(method, url, params=self._address.query, data=body, allow_redirects=False)


def is_ready(address: Address) -> bool:
    """Ask /health, or else the list of models. A server that is loading gives 503, or does not listen yet."""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError), contextlib.closing(_Session(address)) as session:
        status = session.get(f"{address.root}/health").status
        if status in _NO_SUCH_PAGE:
            status = session.get(f"{address.url}/models").status
        return status in _NO_SUCH_PAGE or status not in _SERVER_ERRORS
    return False


class Client:
    def __init__(self, address: Address, config: ModelConfig, tap: MeterTap) -> None:
        self.model = config.model
        self.extensions = [*_AGAINST_CACHING, *_WAYS_TO_HOLD_LENGTH[: config.ignore_eos]]
        self.chat_only = False
        self._address, self._config, self._tap = address, config, tap
        self._has_negotiated = False
        self._session = _Session(address)

    def close(self) -> None:
        self._session.close()

    def served_models(self) -> list[dict[str, Any]]:
        """The models that the server lists. Empty where the server does not say."""
        with self._explained():
            page = self._session.get(f"{self._address.url}/models", self._config.timeout)
        try:
            return [model for model in json.loads(page.body)["data"] if isinstance(model, dict)]
        except (ValueError, KeyError, TypeError):
            return []

    def version(self) -> str | None:
        """The server's own, or else what its HTTP header says."""
        header = None
        for path, key in _VERSIONS.items():
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError):
                page = self._session.get(f"{self._address.root}/{path}")
                header = header or page.server_header
                if page.status in _SUCCESSES and isinstance(version := json.loads(page.body)[key], str):
                    return self._address.scrubbed(version)[:_MAX_ERROR_CHARACTERS]
        return header

    def complete(self, prompts: Sequence[Prompt], traffic: Sender, options: RequestOptions) -> list[Reply]:
        """Replies in the order of the prompts. The first call learns what the server accepts, if it refuses."""
        try:
            return self._session.run(self._all(prompts, traffic, options))
        except ServerError as error:
            if self._has_negotiated or error.status not in (400, 404, 405, 422):
                raise
            self._session.run(self._negotiate(shortest_prompt(is_chat=bool(prompts[0].messages))))
            return self._session.run(self._all(prompts, traffic, options))
        finally:
            self._has_negotiated = True

    def ask(self, prompt: Prompt, salt: str | None = None) -> Reply:
        """The reply to one request, sent alone. `salt` is as in `RequestOptions`."""
        return self.complete([prompt], Traffic(1), RequestOptions(salt=lambda _: salt))[0]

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

    async def _all(self, prompts: Sequence[Prompt], traffic: Sender, options: RequestOptions) -> list[Reply]:
        async def read_tap() -> None:
            while self._tap.joules_so_far:
                self._tap.read()
                await asyncio.sleep(_TAP_EVERY_S)

        reading = asyncio.create_task(read_tap())
        try:
            with garbage.collector_paused():  # a full collection would show as the server's latency
                return await traffic.run(
                    prompts, lambda prompt, token_s: self._one(prompt, self.extensions, options, token_s)
                )
        finally:
            reading.cancel()

    async def _one(
        self,
        prompt: Prompt,
        extensions: Sequence[str],
        options: RequestOptions | None = None,
        token_s: list[float] | None = None,
    ) -> Reply:
        prompt, options = prompt.as_chat() if self.chat_only else prompt, options or RequestOptions()
        prompt = prompt.opened_with(options.opening(prompt)) if options.opening else prompt
        endpoint = "chat/completions" if prompt.messages else "completions"
        body, reader = self._body(prompt, extensions, options), ReplyReader(now_s(), token_s)
        with self._explained():
            async with asyncio.timeout(self._config.timeout):
                await self._session.post(endpoint, body, reader)
            reply = reader.finish(now_s())
        if options.most_hits is not None and (reply.cached_tokens or 0) > options.most_hits:
            raise EnergybenchError(
                f"The server took {reply.cached_tokens} prompt tokens from its prompt cache, so their energy would be "
                "missing. Start it with the cache off: --no-enable-prefix-caching in vLLM, --disable-radix-cache in "
                "SGLang, enable_block_reuse: false in TensorRT-LLM. Or set `prefix_cache: true`."
            )
        return reply

    def _body(self, prompt: Prompt, extensions: Sequence[str], options: RequestOptions) -> bytes:
        cached = {"cache_prompt": True, "cache_salt": salt} if (salt := options.salt(prompt)) else {}
        body = {
            "model": self.model,
            **({"messages": list(prompt.messages)} if prompt.messages else {"prompt": prompt.text}),
            "max_tokens": prompt.max_new_tokens,
            "temperature": 0,
            "stream": True,
            **({"stream_options": {"include_usage": True}} if self._config.extra_body.get("stream", True) else {}),
            **{name: cached.get(name) or _EXTENSIONS[name](prompt.max_new_tokens) for name in extensions},
            **prompt.fields,
            **self._config.extra_body,
            **({"temperature": 0} if options.is_greedy else {}),
        }
        return json.dumps({key: value for key, value in body.items() if value is not None}, default=str).encode()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Every fault of one request becomes a message that names the server and holds no secret."""
        status, hint = None, "Check that it is running, and see its log."
        try:
            yield
            return
        except TimeoutError:
            problem, hint = f"timed out after {self._config.timeout:g} s.", "See its log, or raise `timeout`."
        except aiohttp.ClientConnectorError as error:
            problem = f"cannot be reached: {error.os_error}."
            hint = "Start it and wait until it is ready, or correct base_url."
            if error.errno == errno.EMFILE:
                raise EnergybenchError(
                    "pytest may open no more files, and each request in flight is one. Raise `ulimit -n`, or lower "
                    "the load."
                ) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # aiohttp's own words quote the URL and what the server sent, which may be a secret or a reply.
            is_garbled = isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError)
            cause = "what it sent is not HTTP" if is_garbled else "it closed the connection"
            problem = f"cut the connection before the reply's end: {cause}."
        except ServerError as error:
            problem, status = str(error), error.status
            hint = "" if status is None else _HINTS.get(status, "See its log.")
            if error.is_too_long:
                step = (
                    "Lower context_length to what it takes"
                    if self._config.context_length
                    else "Set context_length to the server's"
                )
                hint = f"{step}, and long prompts are cut to fit."
        problem = self._address.scrubbed(problem)[:_MAX_ERROR_CHARACTERS]
        raise ServerError(f"The server at {self._address.shown_url} {problem}\n{hint}".strip(), status) from None
