"""A known load for testing a GPU's sensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from pytest_energybench import device
from pytest_energybench.clock import now_s
from pytest_energybench.errors import EnergybenchError

_SIDE = 4096
_CALLS_BETWEEN_WAITS = 4


def gemm_load(uuid: str) -> Callable[[float], None] | None:
    """What multiplies matrices on that GPU for the given seconds. None if torch cannot use the GPU."""
    import torch

    try:
        devices = (device.resolve(f"cuda:{index}") for index in itertools.count())
        target = next(one for one in devices if uuid.endswith(device.uuid_of(one)))
    except EnergybenchError:
        return None
    seeded = torch.Generator().manual_seed(0)
    a, b, out = (torch.randn(_SIDE, _SIDE, generator=seeded).to(target, torch.float16) for _ in range(3))
    wait = device.waiter(target)

    def load(seconds: float) -> None:
        until_s = now_s() + seconds
        while now_s() < until_s:
            for _ in range(_CALLS_BETWEEN_WAITS):
                torch.matmul(a, b, out=out)
            wait()

    return load
