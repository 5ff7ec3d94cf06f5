"""Writing a file so that a crash or a full disk leaves the old content or the new, never a part."""

import os
from pathlib import Path

from uvit.errors import UvitError


def write_atomically(path: Path, content: bytes) -> None:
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
