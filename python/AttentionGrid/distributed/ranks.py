"""Talks to the other ranks of a group, so that a fault on one is an error on all."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from typing import Any, ParamSpec

import torch
import torch.distributed as dist
from torch import Tensor

_MESSAGE_BYTES = 2048
_ERROR_CHARACTERS = 300  # JSON spends up to six bytes on each.
_TAG = 0x52494E47  # Keeps our messages apart from the caller's under gloo. NCCL has no tags.
_calls = itertools.count()
_Arguments = ParamSpec("_Arguments")


def never_compiled(function: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Tensor:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call


@dataclass
class Transfer:
    """Tensors on their way. It holds those that leave until they have left."""

    works: list[Any]
    leaving: Sequence[Tensor]
    arriving: Sequence[Tensor]

    def wait(self) -> Sequence[Tensor]:
        """The tensors that have arrived. The transfer keeps none."""
        for work in self.works:
            work.wait()
        arrived, self.works, self.leaving, self.arriving = self.arriving, [], (), ()
        return arrived


class Ranks:
    """A process group, as the function `op` uses it for the tensor `x`."""

    def __init__(self, op: str, group: dist.ProcessGroup | None, x: Any = None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(f"{op}: call torch.distributed.init_process_group first")
        if not isinstance(group, dist.ProcessGroup | None):
            got = "one without it" if group is dist.GroupMember.NON_GROUP_MEMBER else repr(group)
            raise ValueError(f"{op}: group must be a process group with this rank, got {got}")
        self.op = op
        self.group: Any = dist.group.WORLD if group is None else group
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        self.backends = dict(x.split(":") for x in dist.get_backend_config(group).split(","))
        # NCCL talks from the current device, which need not be the tensor's.
        self._gpu = x.device.index if isinstance(x, Tensor) and x.is_cuda else -1

    def check_device(self, name: str, x: Tensor) -> None:
        backend = self.backends.get(x.device.type)
        if backend is None or (backend == "gloo" and not x.is_cpu):
            raise ValueError(
                f"{self.op}: {name} must be on the CPU for gloo and on CUDA for NCCL, got "
                f"{x.device} for {dist.get_backend(self.group)}"
            )

    def agree(self, describe: Callable[[], tuple[dict[str, Any], int]]) -> tuple[list[int], int]:
        """Raises on every rank if `describe` raises on any, and the group then stays usable.

        `describe` returns facts that must be the same on all ranks, and this rank's length.
        The result is the length on each rank, and a number that all ranks know this call by.
        """
        try:
            facts, length = describe()
        except Exception as error:
            text = str(error).removeprefix(f"{self.op}: ").encode("ascii", "replace").decode()
            self._tell_all({"error": text[:_ERROR_CHARACTERS]})
            raise
        facts = {"the function": self.op, "the pass": "forward"} | facts
        messages = self._tell_all({"facts": facts, "length": length, "call": next(_calls)})
        for rank, message in enumerate(messages):
            if "error" in message:
                raise ValueError(f"{self.op}: rank {rank} refused its input: {message['error']}")
        for rank, message in enumerate(messages):
            for name, fact in messages[0]["facts"].items():
                if message["facts"][name] != fact:
                    raise ValueError(
                        f"{self.op}: {name} must be the same on all ranks, got {fact} on rank 0 "
                        f"and {message['facts'][name]} on rank {rank}"
                    )
        return [message["length"] for message in messages], messages[0]["call"]

    def agree_on_backward(self, call: int) -> None:
        """Raises on every rank unless all are differentiating the same call."""
        self.agree(lambda: ({"the pass": "backward", "the call to differentiate": call}, 0))

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """The `x` of each rank, all of one shape."""
        with self.committed():
            parts = [x.new_empty(x.shape) for _ in range(self.count)]
            dist.all_gather(parts, x.contiguous(), self.group)
        return parts

    def exchange(
        self, target: int, leaving: Sequence[Tensor], source: int, arriving: Sequence[Tensor]
    ) -> Transfer:
        """Starts to send and to receive. All ranks must start their exchanges in one order."""
        operations = [
            dist.P2POp(operation, x, group=self.group, tag=_TAG, group_peer=peer)
            for operation, peer, tensors in (
                (dist.irecv, source, arriving),
                (dist.isend, target, leaving),
            )
            for x in tensors
            if x.numel()
        ]
        return Transfer(dist.batch_isend_irecv(operations) if operations else [], leaving, arriving)

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Work that others wait for. If it fails, they see the connection close and fail too."""
        try:
            with torch.cuda.device(self._gpu) if self._gpu >= 0 else nullcontext():
                yield
        except BaseException as error:
            error.add_note(f"{self.op}: rank {self.rank} stopped midway and closed its group")
            self._hang_up()
            raise

    def _tell_all(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        data = bytearray(json.dumps(message).encode().ljust(_MESSAGE_BYTES))
        device = "cpu" if "cpu" in self.backends else next(iter(self.backends))
        if device == "cuda" and self._gpu >= 0:
            device = f"cuda:{self._gpu}"
        parts = self.all_gather(torch.frombuffer(data, dtype=torch.uint8).to(device))
        return [json.loads(row.tobytes()) for row in torch.stack(parts).cpu().numpy()]

    def _hang_up(self) -> None:
        # gloo ignores `abort`, but closes every connection when a receive times out.
        if self.backends.get("cpu") == "gloo":
            for peer in set(range(self.count)) - {self.rank}:
                with suppress(RuntimeError):
                    never = self.group.recv([torch.empty(1, device="cpu")], peer, _TAG + 1)
                    never.wait(timedelta(milliseconds=1))
        self.group.abort()
