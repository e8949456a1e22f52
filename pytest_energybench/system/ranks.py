"""The ranks of a distributed job, each a pytest of its own, and a channel between them through torch.distributed."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import os
import pickle
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_energybench.errors import EnergybenchError, first_line

_HEADER_BYTES, _SHORT_BYTES = 8, 256  # a chunk's messages fit, and so take one round
_TO_JOIN = datetime.timedelta(minutes=10)
_TO_ANSWER = datetime.timedelta(days=1)  # a rank may wait for a sensor's lock. One that dies is noticed at once.
_BETWEEN_SIGNALS = datetime.timedelta(seconds=1)


class RankLostError(EnergybenchError):
    """The channel is closed, and the run cannot go on."""


class Place(NamedTuple):
    """This process's place in its job."""

    rank: int
    ranks: int

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> Place | None:
        """From the variables that torchrun and other launchers set. None for a process on its own."""
        with contextlib.suppress(KeyError, ValueError):
            place = cls(int(variables["RANK"]), int(variables["WORLD_SIZE"]))
            return place if 0 <= place.rank < place.ranks > 1 else None
        return None


def is_in_a_process_group() -> bool:
    """Whether this process is one of several in torch.distributed's default group."""
    distributed = sys.modules.get("torch.distributed")
    is_in_one = distributed and distributed.is_available() and distributed.is_initialized()
    return bool(distributed and is_in_one and distributed.get_world_size() > 1)


class Channel:
    """A gloo group of our own. torch does not list it, so it outlives the groups that tests make and destroy."""

    def __init__(self, store: Any, place: Place) -> None:
        distributed = importlib.import_module("torch.distributed")
        self.place = place
        try:
            run = store.add(f"energybench/runs/{place.rank}", 1)  # a job may run pytest more than once
            own_store = distributed.PrefixStore(f"energybench/{run}", store)
            self._group: Any = distributed.ProcessGroupGloo(own_store, place.rank, place.ranks, _TO_JOIN)
        except RuntimeError as error:
            raise RankLostError(
                f"the {place.ranks} ranks could not meet over gloo: {first_line(error)}. Run the same pytest command "
                "on each, and name the network interface in GLOO_SOCKET_IFNAME if need be."
            ) from None
        self._options = distributed.distributed_c10d.AllgatherOptions()
        self._options.timeout = _TO_ANSWER

    @classmethod
    def through_torchrun(cls, place: Place) -> Channel | None:
        """Meet at torchrun's store, which is there before any test has made a process group."""
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        distributed = importlib.import_module("torch.distributed")
        store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_TO_JOIN)
        return cls(distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store), place)

    @classmethod
    def through_the_default_group(cls, place: Place) -> Channel | None:
        if not is_in_a_process_group() or sys.modules["torch.distributed"].get_world_size() != place.ranks:
            return None
        return cls(sys.modules["torch.distributed"].distributed_c10d._get_default_store(), place)

    def exchange(self, message: object) -> list[Any]:
        """Send this to all, and return each rank's message. Every rank must call it."""
        body = pickle.dumps(message)
        parts = self._gather(len(body).to_bytes(_HEADER_BYTES) + body[:_SHORT_BYTES], _HEADER_BYTES + _SHORT_BYTES)
        longest = max(int.from_bytes(part[:_HEADER_BYTES]) for part in parts)
        bodies = self._gather(body, longest) if longest > _SHORT_BYTES else [part[_HEADER_BYTES:] for part in parts]
        return [pickle.loads(one) for one in bodies]  # which stops before the padding

    def close(self) -> None:
        """Wait until every rank has read its last message, and end gloo's threads, which may abort Python's exit."""
        with contextlib.suppress(RankLostError):
            self.exchange(None)
        self._group = None

    def _gather(self, sent: bytes, size: int) -> list[bytearray]:
        torch = sys.modules["torch"]
        if self._group is None:
            raise RankLostError("another rank has gone, so the run cannot go on.")
        own, *received = (bytearray(sent.ljust(size, b"\0")) for _ in range(1 + self.place.ranks))
        tensors = [torch.frombuffer(one, dtype=torch.uint8) for one in (own, *received)]
        try:
            work = self._group.allgather([tensors[1:]], tensors[:1], self._options)
            while not work.is_completed():
                with contextlib.suppress(RuntimeError):  # one long wait would be deaf to Ctrl-C and to time-outs
                    work.wait(_BETWEEN_SIGNALS)
            work.wait()
        except RuntimeError:
            self._group = None
            raise RankLostError("another rank has died or left, so the run cannot go on. See its output.") from None
        return received
