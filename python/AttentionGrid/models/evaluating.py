"""Evaluation mode for the length of a call, in any number of threads."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_lock = threading.RLock()
_callers: Counter[int] = Counter()
_was_training: dict[int, bool] = {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Each submodule gets its own mode back when the last call that uses it ends."""
    modules = {id(module): module for module in model.modules()}
    with _lock:
        for key, module in modules.items():
            _was_training.setdefault(key, module.training)
        _callers.update(modules.keys())
    try:
        with _lock:
            model.eval()
        yield
    finally:
        with _lock:
            _callers.subtract(modules.keys())
            modes = {key: _was_training.pop(key) for key in modules if not _callers[key]}
            for key in modes:
                del _callers[key]
            for key, training in modes.items():
                # A layer's `train` may undo what its `eval` did, as LoRA's unmerges its weights.
                # It also reaches the submodules, so it must not run while any is in use.
                if len(modes) < len(modules):
                    modules[key].training = training
                elif modules[key].training != training:
                    modules[key].train(training)
