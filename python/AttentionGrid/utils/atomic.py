"""A file that appears whole or not at all, and leaves nothing behind if its writer is killed."""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".attentiongrid-partial-"


def _remove_abandoned(parent: Path) -> None:
    """A writer holds its lock from before its file exists, and the system frees a dead one's."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            with (folder / "lock").open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                was_started = (folder / "file").exists()
            if was_started:
                shutil.rmtree(folder)


def _check_replaceable(path: Path) -> None:
    """A rename asks only the folder for permission."""
    if path.is_dir():
        raise IsADirectoryError("it is a folder; expected the path of a file")
    if not path.is_file():
        raise FileExistsError("it is a device, pipe or socket; expected the path of a file")
    if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise PermissionError("it is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place and the permissions of `path`.

    It lies in a folder of its own, since safetensors makes a further temporary file beside it.
    """
    if path.exists():
        _check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    with (
        tempfile.TemporaryDirectory("", _PREFIX, path.parent, ignore_cleanup_errors=True) as folder,
        Path(folder, "lock").open("w") as lock,
    ):
        with suppress(OSError):  # Where there are no locks, no folder counts as abandoned either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        (partial := Path(folder, "file")).touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        partial.chmod(mode)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
