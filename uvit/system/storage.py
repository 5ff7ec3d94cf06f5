"""Files that several processes share, and that a crash or a full disk must not damage."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from uvit.system.errors import UvitError

LEASE_SECONDS = 30


def timestamp(seconds: float) -> str:
    """In one form, since times are compared as text."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UvitError(f"Could not write {path}: {error.strerror}. Everything saved earlier is intact.") from error


@contextmanager
def locked(path: Path, seconds: float = -1) -> Iterator[None]:
    """A lock that dies with its holder. Raises filelock's Timeout after `seconds`, unless that is negative."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(path, timeout=seconds, fallback_to_soft=False))
            except Timeout:
                raise
            except OSError:  # no flock on this file system: a lease runs out when nobody renews it
                wait = seconds if seconds < 0 else seconds + 1.5 * LEASE_SECONDS
                stack.enter_context(SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, timeout=wait))
        except Timeout:
            raise
        except OSError as error:
            raise UvitError(f"Could not write in {path.parent}: {error.strerror}") from error
        yield
