"""Hashing every image of a data set, once: later launches find the hashes in the cache."""

import hashlib
import io
import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from uvit.data.splits import Split
from uvit.system import paths
from uvit.system.errors import BadImage, UvitError, raising
from uvit.system.resources import available_cores, worker_context
from uvit.system.storage import locked, write_atomically

CHUNK = 500  # a set of this many images or fewer is simply read again
Digests = tuple[list[np.ndarray], list[dict[str, str]], str]


def cache_entry(folder: Path) -> Path:
    """Where what was learnt of `folder` is kept."""
    return paths.cache_dir() / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]


def image_digest(image: Tensor) -> bytes:
    """Of the decoded pixels, so that the file format does not count."""
    return hashlib.sha256(repr(tuple(image.shape)).encode() + image.permute(1, 2, 0).numpy().tobytes()).digest()[:16]


class _Chunks(Dataset):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, start: int) -> tuple[bytes, dict[str, str]] | UvitError:
        digests = []
        errors = {}
        for index in range(start, min(start + CHUNK, len(self.split))):
            try:
                digests.append(image_digest(self.split.image(index)))
            except BadImage as error:
                digests.append(bytes(16))
                errors[str(index)] = str(error)
            except UvitError as error:
                return error
        return b"".join(digests), errors


def _read(splits: list[Split]) -> Digests:
    digests = []
    errors = []
    stored = hashlib.sha256()
    for split in splits:
        starts = range(0, len(split), CHUNK)
        workers = min(available_cores(), len(starts) // 10) if split.state else 0
        context = worker_context() if workers else None
        loader = DataLoader(_Chunks(split), None, sampler=starts, num_workers=workers, multiprocessing_context=context)
        chunks = list(raising(tqdm(loader, "Reading every image once", delay=10, leave=False, mininterval=5)))
        digests.append(np.frombuffer(b"".join(chunk for chunk, _ in chunks), "S16"))
        errors.append({index: error for _, found in chunks for index, error in found.items()})
        for buffer in split.stored_content():
            stored.update(buffer)
        stored.update(split.labels.numpy().tobytes())
    return digests, errors, stored.hexdigest()


def read_digests(splits: list[Split], folder: Path) -> Digests:
    """For each split, its images' digests and what is wrong with its corrupt ones; and the fingerprint of format 1."""
    if not splits[0].state or sum(map(len, splits)) <= CHUNK:
        return _read(splits)
    state = [split.state + hashlib.sha256(split.labels.numpy().tobytes()).hexdigest() for split in splits]
    path = cache_entry(folder) / "digests.npz"
    with locked(path.with_suffix(".lock")):  # one rank reads, and the others wait for it
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as cached:
            known, errors, stored = json.loads(str(cached["notes"]))
            if known == state:
                return [cached[f"arr_{index}"] for index in range(len(splits))], errors, stored
        digests, errors, stored = _read(splits)
        np.savez(file := io.BytesIO(), *digests, notes=json.dumps([state, errors, stored]))
        write_atomically(path, file.getvalue())
    return digests, errors, stored
