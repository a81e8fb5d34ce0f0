"""Files that are replaced in one step, and temporary ones that do not outlive a kill for long.

A process holds a lock on each of its temporary files and folders. The kernel drops the lock however
the process ends, so one that can be locked is abandoned, and the next writer removes it.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from onnxfuse.errors import InputError

_TEMPORARY_NAME = re.compile(r"\.onnxfuse-[0-9a-f]{16}\.tmp")


@dataclass(frozen=True)
class Draft:
    """A file under a temporary name."""

    file: BinaryIO
    path: Path

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self, target: Path) -> None:
        """Rename the synced file. A link at `target` is replaced, and what it led to is kept."""
        _copy_permissions(target, self.path)
        os.replace(self.path, target)


def write_file(target: Path, pieces: Iterable[bytes]) -> None:
    """Leave `target` whole, old or new, whatever happens."""
    with explain_failure(target), draft_for(target) as draft:
        draft.file.writelines(pieces)
        draft.sync()
        draft.publish(target)


@contextlib.contextmanager
def explain_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from None


@contextlib.contextmanager
def draft_for(target: Path) -> Iterator[Draft]:
    """An empty file beside `target`, with its permissions. It is removed unless it is published."""

    def create(path: Path) -> int:
        mode = 0o600 if target.exists() else 0o666
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    with _temporary(target.parent, create) as (path, descriptor):
        _copy_permissions(target, path)
        with open(descriptor, "wb", closefd=False) as file:
            yield Draft(file, path)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder in the system's temporary one."""

    def create(path: Path) -> int:
        while True:
            path.mkdir(0o700)
            # Until it is locked, another writer can take it for abandoned.
            with contextlib.suppress(FileNotFoundError):
                return os.open(path, os.O_RDONLY)

    with _temporary(Path(tempfile.gettempdir()), create) as (path, _):
        # The outer one stays locked, so exclusive() on it would wait for ever.
        (path / "files").mkdir()
        yield path / "files"


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Take turns with the other threads and processes that ask for this folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _lock(descriptor)
        yield
    finally:
        # Closing is not enough: a process that was forked meanwhile shares the lock.
        _lock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _lock(descriptor: int, operation: int = fcntl.LOCK_EX) -> None:
    # A file system without locks can still be written to. Nothing on it counts as abandoned.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, operation)


@contextlib.contextmanager
def _temporary(folder: Path, create: Callable[[Path], int]) -> Iterator[tuple[Path, int]]:
    _remove_abandoned(folder)
    while True:
        path = folder / f".onnxfuse-{secrets.token_hex(8)}.tmp"
        descriptor = create(path)
        try:
            _lock(descriptor)
            # Until it was locked, another writer could take it for abandoned.
            if path.exists():
                yield path, descriptor
                return
        finally:
            _remove(path)
            os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(".onnxfuse-*.tmp"):
        if not _TEMPORARY_NAME.fullmatch(path.name):
            continue
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                _remove(path)
            finally:
                os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _copy_permissions(source: Path, path: Path) -> None:
    """The group, owner, mode and access list, as far as this user and file system allow."""
    if not source.exists():
        return
    with contextlib.suppress(OSError):
        status = source.stat()
        os.chown(path, -1, status.st_gid)
        os.chown(path, status.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copystat(source, path)
        os.utime(path)
