"""Lets vLLM 0.28's own wheel serve on a CPU: plain torch in place of the few compiled CPU operators that it lacks.

With STEP_ON_RIG=0 (or 0,1), each step of the model also runs a kernel on those simulated cards, for STEP_MS and a
little more for each token.
"""

import os

import torch


def slots(starts, positions, blocks, out, size):
    counts = (starts[1:] - starts[:-1]).long()
    rows = torch.repeat_interleave(torch.arange(len(counts)), counts)
    at = positions[: len(rows)]
    out[: len(rows)] = blocks[rows, at // size].long() * size + at % size


def store(key, value, keys, values, where, *_):
    size = keys.shape[2]
    keys[where // size, :, where % size] = key[: len(where)]
    values[where // size, :, where % size] = value[: len(where)]


def attend(query, keys, values, out, starts, lengths, scale, causal, _alibi, _window, blocks, *_):
    size, starts = keys.shape[2], starts.tolist()
    for row, length in enumerate(lengths.tolist()):
        first, end = starts[row], starts[row + 1]
        own = blocks[row, : -(-length // size)]
        k, v = (one[own].transpose(0, 1).flatten(1, 2)[None, :, :length] for one in (keys, values))
        is_masked = causal and end - first > 1
        mask = torch.ones(end - first, length, dtype=torch.bool).tril(length - end + first) if is_masked else None
        q = query[first:end].transpose(0, 1)[None]
        seen = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        out[first:end] = seen[0].transpose(0, 1)


def register():
    ops = torch.ops._C
    ops.compute_slot_mapping_kernel_impl = slots
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend
    ops.init_cpu_memory_env = ops.get_scheduler_metadata = lambda *_: None
    ops.silu_and_mul = ops.gelu_new = None  # named, and never called under custom_ops=none
    if cards := os.environ.get("STEP_ON_RIG"):
        ops.get_scheduler_metadata = lambda *args: charge(cards, requests=args[0], tokens=int(args[6][-1]))


def charge(cards, requests, tokens):
    import rig

    gpus = [rig.Gpu(int(index)) for index in cards.split(",")]
    step_s = float(os.environ.get("STEP_MS", "8")) / 1e3 * (1 + tokens / 400)
    for gpu in gpus:
        gpu.launch(min(300 + 4 * requests + 0.2 * tokens, 650), step_s)
    for gpu in gpus:
        gpu.synchronize()
