"""Processes that form a torch.distributed group on loopback and run one function after another."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

# The group's own timeout is longer, so a rank that waits for nothing fails the test.
PATIENCE = 300

# Importing torch takes seconds, and forking a process that has it takes none.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "AttentionGrid.distributed",
        "hypothesis.strategies",
        "pytest",
        "torch._dynamo",
        "torch._inductor.config",
    ]
)


def _serve(pipe, store, rank, size, device):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        f"file://{store}",
        timedelta(seconds=3 * PATIENCE),
        world_size=size,
        rank=rank,
    )
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


class World:
    def __init__(self, size, device="cpu"):
        self.size, self._device, self._ranks = size, device, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []

    def run(self, function, *arguments, dies=None):
        """The result on each rank but `dies`. After a failure, the next run has new processes."""
        if not self._ranks:
            self._start()
        try:
            for _, pipe in self._ranks:
                pipe.send((function, arguments))
            return [self._result(x) for rank, (_, x) in enumerate(self._ranks) if rank != dies]
        except BaseException:
            self.__exit__()
            raise

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, f"{self._folder.name}/store", rank, self.size, self._device)
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    @staticmethod
    def _result(pipe):
        assert pipe.poll(PATIENCE), "a rank hangs"
        result, failure = pipe.recv()
        assert failure is None, failure
        return result
