"""How many streamed tokens a second the client takes on one core, at a concurrency of 256.

It is set against the same requests through httpx's streaming, in turns. The server
sends each token on its own, as fast as it can. Tokens are counted over the client's CPU time, so that a server which
shares its core does not count against it.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx

from pytest_energybench.measure.task import MeterTap
from pytest_energybench.models.engines.server_address import address_of
from pytest_energybench.models.engines.server_client import Client, RequestOptions
from pytest_energybench.models.engines.server_reply import ReplyReader
from pytest_energybench.models.engines.traffic import Traffic
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt

SERVER = Path(__file__).parents[1] / "tests/models/batching_server.py"
CONCURRENCY, TOKENS, ROUNDS = 256, 128, 5
ENOUGH_TOKENS_PER_S, ENOUGH_RATIO = 30_000, 2.5  # either will do: the ratio is for slow hosts
PROMPTS = [Prompt(f"prompt {index}", TOKENS).as_chat() for index in range(CONCURRENCY)]


async def through_httpx(url):
    async def one(prompt):
        reader, body = ReplyReader(0), {"messages": prompt.messages, "max_tokens": TOKENS}
        async with http.stream("POST", f"{url}/chat/completions", json=body) as response:
            async for data in response.aiter_bytes():
                reader.feed(data, time.monotonic())
        return reader.finish(0)

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(trust_env=False, timeout=None, limits=limits, verify=False) as http:
        return await asyncio.gather(*map(one, PROMPTS))


def rates(run):
    """Tokens for each second of the client's CPU time, and of the clock's."""
    cpu_s, wall_s = time.thread_time(), time.monotonic()
    tokens = sum(len(reply.token_s) for reply in run())
    assert tokens == CONCURRENCY * TOKENS
    return tokens / (time.thread_time() - cpu_s), tokens / (time.monotonic() - wall_s)


def main():
    with subprocess.Popen([sys.executable, SERVER, "--step-ms=0"], stdout=subprocess.PIPE) as server:
        try:
            config = ModelConfig(base_url=f"http://127.0.0.1:{int(server.stdout.readline())}/v1")
            client = Client(address_of(config), config, MeterTap())
            ours, theirs = [], []
            for _ in range(ROUNDS):
                ours.append(rates(lambda: client.complete(PROMPTS, Traffic(CONCURRENCY), RequestOptions())))
                theirs.append(rates(lambda: asyncio.run(through_httpx(config.base_url))))
            client.close()
        finally:
            server.kill()
    for name, seen in (("ours", ours), ("httpx", theirs)):
        on_a_core, by_the_clock = map(statistics.median, zip(*seen, strict=True))
        print(f"{name}: {on_a_core:,.0f} tokens/s on one core; {by_the_clock:,.0f} by the clock")
    ratio = statistics.median(one[0] / other[0] for one, other in zip(ours, theirs, strict=True))
    print(f"ratio: {ratio:.1f}")
    return ratio < ENOUGH_RATIO and statistics.median(on_a_core for on_a_core, _ in ours) < ENOUGH_TOKENS_PER_S


if __name__ == "__main__":
    sys.exit(main())
