"""Turns one recorded call into work that can be measured, as a kernel is: in a CUDA graph, with its weights cold."""

from __future__ import annotations

import functools
import itertools
import math
import operator

import torch

from pytest_energybench import device as devices
from pytest_energybench.kernels import counting, launch, tensors
from pytest_energybench.kernels.operators.recording import Call
from pytest_energybench.measure.work import Work

_GRAPH_LAUNCHES = 96  # in the time of so many small kernels, the host has launched the graph again
_MOST_COPIES = 64


def work_for(call: Call, device: torch.device, weights_are_cold: bool) -> Work:
    """What the work made itself is taken to be in the cache still, so only older tensors rotate through copies."""
    assert call.arguments is not None
    recorded = call.arguments.safe_for(call.operator)
    own = recorded.tensors
    rotates = [
        is_old and weights_are_cold and one.device == device for one, is_old in zip(own, recorded.are_old, strict=True)
    ]
    old_bytes = sum(counting.stored_bytes(one) for one in itertools.compress(own, rotates))
    copies = math.ceil(launch.CACHES_TO_PASS * devices.cache_bytes(device) / old_bytes) if old_bytes else 1
    copies = copies if copies <= _MOST_COPIES else 1  # so small that a miss costs little beside the launch
    sets = [
        own,
        *(
            [tensors.copy_of(one) if is_rotated else one for one, is_rotated in zip(own, rotates, strict=True)]
            for _ in range(copies - 1)
        ),
    ]
    calls = [functools.partial(call.operator, *one.args, **one.kwargs) for one in map(recorded.with_tensors, sets)]
    in_turn, wait = map(operator.call, itertools.cycle(calls)).__next__, devices.waiter(device)
    if device.type != "cuda":
        return Work(in_turn, wait)
    batch = copies * math.ceil(_GRAPH_LAUNCHES / call.size / copies)
    replay = devices.capture_graph(in_turn, batch, device)
    return Work(lambda: (calls, replay()), wait, batch=batch)  # a graph holds only the addresses of its inputs
