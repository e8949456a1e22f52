"""An OpenAI-compatible server on loopback, whose habits and faults are picked by the model's name.

A token is a word, and a prompt has one more, as if for BOS. It prints its port. Each token burns CPU time or, given
the index of a simulated GPU as its argument, holds that at 300 W.
"""

import importlib
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OPENAI_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "stream", "stream_options"}
NATURAL_LENGTH = 3
SMALL_CONTEXT = 32
received, cache, in_flight = [], set(), set()
gpu = importlib.import_module("rig").Gpu(int(sys.argv[1])) if sys.argv[1:] else None


def burn(seconds):
    if gpu:
        gpu.launch(300, 10 * seconds)
        gpu.synchronize()
        return
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Handler(BaseHTTPRequestHandler):
    is_json = False

    def log_message(self, *_):
        pass

    def send_json(self, value, status=200):
        self.protocol_version, self.is_json = "HTTP/1.1", True
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.send_header("Connection", "keep-alive")
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = True  # unannounced, as llama.cpp may

    def finish(self):
        time.sleep(0.05 if self.is_json else 0)
        super().finish()

    def event(self, value):
        self.wfile.write(f"data: {json.dumps(value, ensure_ascii=False)}\r\n\r\n".encode())

    def do_GET(self):
        if self.path == "/received":
            self.send_json(received)
            received.clear()
            cache.clear()
        else:
            context = {"meta": {"n_ctx": SMALL_CONTEXT}} if "llama" in self.path else {"max_model_len": SMALL_CONTEXT}
            self.send_json({"data": [{"id": "small-context", **context}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        in_flight.add(self)
        received.append({"path": self.path, "key": self.headers["Authorization"], "beside": len(in_flight), **body})
        try:
            self.answer(body, body["model"])
        finally:
            in_flight.discard(self)

    def refusal(self, body, habit, prompt_tokens):
        if habit == "strict" and (unknown := set(body) - OPENAI_FIELDS - {"generation_config"}):
            return 422, f"Unexpected fields: {unknown}"
        if habit == "chat-only" and "messages" not in body:
            return 404, "Not Found"
        if habit in ("small-context", "unlisted-context") and prompt_tokens + body["max_tokens"] > SMALL_CONTEXT:
            return 400, f"This model's maximum context length is {SMALL_CONTEXT} tokens."
        if habit == "locked":
            return 401, f"Incorrect key: {self.headers['Authorization']} for {self.path}"
        return (500, "The engine died.") if habit == "broken" and len(received) > 2 else None

    def answer(self, body, habit):
        text = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
        prompt_tokens = len(text.split()) + 1
        if refusal := self.refusal(body, habit, prompt_tokens):
            return self.send_json({"error": {"message": refusal[1]}}, refusal[0])
        held = habit != "stops" and (body.get("ignore_eos") or "min_new_tokens" in body.get("generation_config", ""))
        length = body["max_tokens"] if held else min(body["max_tokens"], NATURAL_LENGTH)
        entry = (text, body.get("cache_salt") if habit == "salted-cache" else None)
        uses_cache = habit.endswith("-cache") and (habit != "switched-cache" or body.get("cache_prompt", True))
        cached = {
            "cached_tokens": prompt_tokens - 1 if uses_cache and (entry in cache or habit == "total-cache") else 0
        }
        cache.add(entry)
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": length, "prompt_tokens_details": cached}
        if habit == "never-streams":
            burn(0.002 * length)
            return self.send_json({"choices": [{"text": "word " * length}], "usage": usage})

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep({"hangs": 2, "slow-start": 0.05, "overlaps": 0.02}.get(habit, 0))
        for token in range(length):
            burn(0.0005 if habit == "overlaps" else 0.002)
            if token % 2 == 0:  # so that chunks are not tokens
                self.event(
                    {"choices": [{"delta": {"content": "a\u2028b"}} if "messages" in body else {"text": "a\u2028b"}]}
                )
        if habit == "cuts":
            return self.event({"choices": [], "usage": usage})
        if habit == "fails-midway":
            return self.event({"error": "out of memory"})
        time.sleep(0.02 if habit == "overlaps" else 0)
        self.event({"choices": [{"text": "", "finish_reason": "length"}]})
        if habit != "no-usage" and body.get("stream_options") == {"include_usage": True}:
            self.event({"choices": [], "usage": usage})
        in_flight.discard(self)
        return self.wfile.write(b"data: [DONE]\n\n")


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    sys.stdout.close()
    server.serve_forever()
