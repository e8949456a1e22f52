"""Scripted servers whose latencies rise with their load, each in another way, with noise on every wait.

`serve` runs one on loopback. `Simulated` runs it with no sockets, on a clock that skips every wait, so that the
product's probes and search can be scored hundreds of times.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import selectors
import time
from unittest import mock

SHAPES = {
    "batching": "itl_p90",  # each step takes longer with the batch
    "prefill": "ttft_p99",  # the first token does
    "knee": "latency_p90",  # both, steeply as the load nears the capacity
    "slots": "ttft_p99",  # requests queue for a slot
    "cliff": "ttft_p50",  # nothing changes up to the capacity, and then the first token takes five times as long
    "thrashing": "itl_p50",  # the same for every token of every request, so that no probe hints at the capacity
}
"""Each with the percentile that its SLO limits."""
TOKENS, NOISE, LONG_RUN = 4, 0.15, 30_000


class Model:
    def __init__(self, shape, capacity, step_s, seed):
        self.shape, self.capacity, self.step_s, self.draws = shape, capacity, step_s, random.Random(seed)
        self.slots, self.in_flight = asyncio.Semaphore(round(0.95 * capacity) if shape == "slots" else 10**6), 0

    async def tokens(self, count):
        self.in_flight += 1
        try:
            async with self.slots:
                for place in range(count):
                    await asyncio.sleep(self.step_s * self.slowdown(place) * self.draws.lognormvariate(0, NOISE))
                    yield
        finally:
            self.in_flight -= 1

    def slowdown(self, place):
        load = self.in_flight / self.capacity
        if self.shape == "knee":
            return 1 + load**3 if load < 2 else 4.5 * load
        if self.shape in ("cliff", "thrashing"):
            return 5 if load > 1 and (self.shape == "cliff") != bool(place) else 1
        return 0.5 + 1.5 * load if self.shape == "batching" or (self.shape == "prefill" and not place) else 1


class _SkippingSelector(selectors.SelectSelector):
    now_s = 0.0

    def select(self, timeout=None):
        self.now_s += timeout or 0
        return []


class Simulated(contextlib.ExitStack):
    """Stands in for the product's engine, while it is entered."""

    def __init__(self, config, shape, capacity, seed, step_s=0.5):
        super().__init__()
        self.config, self.model, self.clock = config, Model(shape, capacity, step_s, seed), _SkippingSelector()
        self.loop = self.enter_context(contextlib.closing(asyncio.SelectorEventLoop(self.clock)))
        self.loop.time = lambda: self.clock.now_s
        for module in ("engines.traffic", "load_probe", "passes"):
            self.enter_context(mock.patch(f"pytest_energybench.models.{module}.now_s", self.loop.time))
        self.enter_context(mock.patch("pytest_energybench.models.passes.starved_s", float))
        self.enter_context(mock.patch("pytest_energybench.models.passes.thread_cpu_s", float))

    def complete(self, prompts, sender):
        from pytest_energybench.models.engines.base import Reply

        async def send(prompt, token_s):
            sent_s = self.clock.now_s
            async for _ in self.model.tokens(prompt.max_new_tokens):
                token_s.append(self.clock.now_s)
            return Reply(len(token_s), 1, "text", sent_s, self.clock.now_s, token_s)

        return self.loop.run_until_complete(sender.run(prompts, send))

    def prepare(self, prompts, warm_up):
        from pytest_energybench.models.engines.traffic import Traffic

        return lambda: self.complete(prompts, Traffic(1))


def with_known_capacity(shape, load, key, step_s):
    """A model's size, a limit on its latency, and its highest load within that limit, which is about `load`.

    They come from long runs. For a concurrency the limit is fitted to the load, and for a rate the load to the limit.
    """
    from pytest_energybench.models import metrics
    from pytest_energybench.models.arrivals import at_rate_s
    from pytest_energybench.models.engines.traffic import Traffic
    from pytest_energybench.models.formats.prompt import Prompt

    def percentile_s(size, traffic, in_a_pass):
        with Simulated(None, shape, size, "truth", step_s) as server:
            prompts = [Prompt("a", TOKENS)] * in_a_pass
            replies = [one for _ in range(math.ceil(LONG_RUN / in_a_pass)) for one in server.complete(prompts, traffic)]
            return metrics.percentiles(replies, [SHAPES[shape]])[SHAPES[shape]].value

    if key == "concurrency":
        either_side_s = [percentile_s(load, Traffic(one), 100 * math.ceil(12 * one / 100)) for one in (load, load + 1)]
        return load, math.sqrt(math.prod(either_side_s)), load
    size, limit_s, low, high = math.ceil(1.2 * load * step_s * TOKENS), TOKENS * step_s, 0.5 * load, 1.3 * load
    while high > 1.01 * low:
        rate = math.sqrt(low * high)
        keeps = percentile_s(size, Traffic(None, at_rate_s(2 * LONG_RUN, rate, 1, seed=0)), 2 * LONG_RUN) <= limit_s
        low, high = (rate, high) if keeps else (low, rate)
    return size, limit_s, low


async def serve(flags):
    model = Model(flags.shape, flags.capacity, flags.step_ms / 1e3, flags.seed)

    def event(value):
        return f"data: {json.dumps(value)}\n\n".encode()

    async def handle(reader, out):
        with contextlib.closing(out), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).lower().decode()
            if head.startswith("get"):
                return out.write(b'HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{"data": [{"id": "m"}]}')
            body = json.loads(await reader.readexactly(int(head.split("content-length:")[1].split()[0])))
            if flags.refuses and model.in_flight >= flags.refuses:
                return out.write(b"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\n\r\n")
            if flags.stalls and model.in_flight >= flags.stalls:
                return await reader.read()
            out.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
            async for _ in model.tokens(body["max_tokens"]):
                out.write(event({"choices": [{"text": " word"}]}))
                until_s = time.thread_time() + flags.busy_ms / 1e3 / model.in_flight
                while time.thread_time() < until_s:
                    pass
            usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": body["max_tokens"]}
            usage |= {"prompt_tokens_details": {"cached_tokens": 0}}
            out.write(event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return None

    await (await asyncio.start_server(handle, "127.0.0.1", flags.port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--shape", choices=SHAPES, default="cliff")
    parser.add_argument("--capacity", type=float)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--busy-ms", type=float, default=0, help="of CPU time in each step, which a batch shares")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--refuses", type=int, help="with this many in flight")
    parser.add_argument("--stalls", type=int, help="never answers a request that finds this many in flight")
    asyncio.run(serve(parser.parse_args()))
