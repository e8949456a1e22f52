"""An OpenAI-compatible server with continuous batching and a prefix cache, for tests and benchmarks.

A token is a word. Each step gives every running request one token, and takes a fixed time: on a simulated GPU at
300 W + 10 W for each request, or else asleep but for a little CPU time.

It streams as vLLM does: a chat opens with its role, a special token has no text, and the last token has the reason.
With --ollama it ignores the fields against caching, reports no hits, cuts a long prompt in silence, sends nothing for a
special token, and closes with a piece of its own.
"""

import argparse
import asyncio
import contextlib
import importlib
import json
import os
import subprocess
import sys
import time
import zlib

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--ollama", action="store_true")
parser.add_argument("--special", default="0:0", help="a slice of each reply's tokens, which have no text")
parser.add_argument("--reasons", type=int, default=0, help="for this many of each reply's tokens")
parser.add_argument("--context", type=int)
parser.add_argument("--reserves", type=int, default=0, help="this much of the context that it lists, as SGLang may")
parser.add_argument("--slots", type=int, default=1000)
parser.add_argument("--step-ms", type=float, default=2)
parser.add_argument("--busy-ms", type=float, default=0.2, help="of CPU time in each step")
parser.add_argument("--gpu", type=int)
parser.add_argument("--replica-gpu", type=int, help="runs the steps in which a prompt has the word 'replica'")
parser.add_argument("--wrong-share", type=float, default=0, help="of its tokens, which are not the model's own")
parser.add_argument("--cache", choices=["salted", "shared", "unreported"], default="salted")
parser.add_argument("--log", help="a file that gets a line of JSON for the start and for each request")
parser.add_argument("--loads-s", type=float, default=0)
parser.add_argument("--child", action="store_true", help="start one that leaves the process group and ignores SIGTERM")
parser.add_argument("--dies-after", type=int)
parser.add_argument("--api-key")
parser.add_argument("--anything", nargs="?")
flags = parser.parse_args()
gpu = None if flags.gpu is None else importlib.import_module("rig").Gpu(flags.gpu)
replica = None if flags.replica_gpu is None else importlib.import_module("rig").Gpu(flags.replica_gpu)
special = range(*map(int, flags.special.split(":")))
jobs, cache, has_jobs, began_s, requests = [], set(), asyncio.Event(), time.monotonic(), []


def log(**entry):
    entry |= {"joules": gpu.total_joules()} if gpu else {}
    if flags.log:
        with open(flags.log, "a") as file:
            print(json.dumps({"at_s": time.monotonic(), "pid": os.getpid(), **entry}), file=file)


def event(value):
    data = f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def token(state):
    word = state % 1000 + 1000 * (state // 1000 % 100 < 100 * flags.wrong_share)
    return f" w{word}", zlib.crc32(b"%d" % word, state)


def piece(text, is_chat, reason=None, key="content", **more):
    choice = {"index": 0, **({"delta": {key: text, **more}} if is_chat else {"text": text}), "finish_reason": reason}
    return event({"id": "cmpl-0123456789abcdef", "object": "chunk", "created": 1, "model": "m", "choices": [choice]})


async def step(batch):
    if gpu:
        own = replica if any(job["is_replicas"] for job in batch) else gpu
        own.launch(300 + 10 * len(batch), flags.step_ms / 1e3)
        await asyncio.to_thread(own.synchronize)
        return
    until_s = time.thread_time() + flags.busy_ms / 1e3 * bool(flags.step_ms)
    while time.thread_time() < until_s:
        pass
    await asyncio.sleep(flags.step_ms / 1e3)


async def steps():
    while await has_jobs.wait():
        await step(batch := jobs[: flags.slots])
        log(tokens=len(batch)) if gpu else None
        for job in batch:
            text, job["state"] = token(job["state"]) if flags.step_ms else ("", 0)
            place, job["left"] = job["length"] - job["left"], job["left"] - 1
            reason, key = (
                None if job["left"] or flags.ollama else "length",
                "reasoning" if place < flags.reasons else "content",
            )
            if not (flags.ollama and place in special):
                job["out"].write(
                    piece("" if place in special else text, job["is_chat"], reason, key) if text else FIXED
                )
            if not job["left"]:
                jobs.remove(job)
                job["done"].set()
        has_jobs.clear() if not jobs else None


def cached_tokens(words, body):
    body = {} if flags.ollama else body
    salt = body.get("cache_salt") if flags.cache == "salted" else None
    prefixes = [(salt, *words[:length]) for length in range(1, len(words))]
    hits = sum(prefix in cache for prefix in prefixes) if body.get("cache_prompt", True) else 0
    cache.update(prefixes)
    return hits


def page(path):
    if time.monotonic() < began_s + flags.loads_s:
        return "503 Loading", {}
    model = {"id": "m"} if flags.ollama else {"id": "m", "max_model_len": flags.context}
    pages = {"/api/version" if flags.ollama else "/version": {"version": "1.2.3"}, "/v1/models": {"data": [model]}}
    pages |= {} if flags.ollama else {"/health": {}}
    return ("200 OK", pages[path]) if path in pages else ("404 Not Found", {})


def words_of(body):
    """An image or a sound is ten tokens."""
    parts = [body.get("prompt") or ""]
    for content in (message["content"] for message in body.get("messages", ())):
        parts += [content] if isinstance(content, str) else [part.get("text", "pixel " * 10) for part in content]
    return " ".join(parts).split()


async def handle(reader, out):
    head = (await reader.readuntil(b"\r\n\r\n")).lower().decode()
    if head.startswith("get"):
        status, value = page(head.split()[1])
        out.write(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{json.dumps(value)}".encode())
        return out.close()
    body = json.loads(await reader.readexactly(int(head.split("content-length:")[1].split()[0])))
    requests.append(None)
    if len(requests) == flags.dies_after:
        print("CUDA out of memory", flush=True)
        os._exit(1)
    words = words_of(body)[: flags.context if flags.ollama else None]
    if flags.context and not flags.ollama and len(words) + body["max_tokens"] + flags.reserves > flags.context:
        out.write(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis exceeds the maximum context length.")
        return out.close()
    hits = cached_tokens(words, body)
    log(body=body, cached=hits, beside=len(jobs))
    out.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    state = zlib.crc32(" ".join(words[-4:]).encode())
    job = {"left": body["max_tokens"], "out": out, "done": asyncio.Event(), "state": state}
    jobs.append(job := job | {"is_chat": "messages" in body, "length": job["left"], "is_replicas": "replica" in words})
    out.write(piece("", is_chat=True, role="assistant") if job["is_chat"] and not flags.ollama else b"")
    has_jobs.set()
    await job["done"].wait()
    usage = {"completion_tokens": body["max_tokens"], "prompt_tokens": len(words)}
    out.write(piece("", job["is_chat"], "length") if flags.ollama else b"")
    usage |= {} if flags.cache == "unreported" or flags.ollama else {"prompt_tokens_details": {"cached_tokens": hits}}
    out.write(event({"choices": [], "usage": usage}) + event("[DONE]") + b"0\r\n\r\n")
    with contextlib.suppress(OSError):
        await out.drain()
    return out.close()


async def main():
    server = await asyncio.start_server(handle, flags.host, flags.port, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    print("arguments:", sys.argv[1:], file=sys.stderr, flush=True)
    child = None
    if flags.child:
        stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
        child = subprocess.Popen([sys.executable, "-c", stubborn], start_new_session=True).pid
    log(started=sys.argv[1:], child=child, mode=os.environ.get("MODE"))
    await steps()


FIXED = piece(" word", is_chat=True)  # so that with no step time the server is quicker than any client
asyncio.run(main())
