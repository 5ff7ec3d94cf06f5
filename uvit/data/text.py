"""Text for character-level models: one file, of which the last tenth is the evaluation set."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uvit.system.errors import require

MAX_BYTES = 100_000_000
MIN_CHARACTERS = 2000
PASSAGE = 200  # characters: too many to be repeated by chance
PASSAGES = 100  # that are looked for in the training text


@dataclass(frozen=True)
class Text:
    classes: list[str]  # the characters
    train: Tensor
    test: Tensor
    identity: dict[str, Any]

    @property
    def facts(self) -> dict[str, Any]:
        sizes = {"classes": len(self.classes), "train_characters": len(self.train), "eval_characters": len(self.test)}
        return self.identity | sizes

    def held_out(self, share: float) -> "Text":
        """The training part alone, with `share` of its end as the evaluation set."""
        kept = int((1 - share) * len(self.train))
        content = np.array(self.classes, "<U1")[self.train.numpy()].tobytes().decode("utf-32-le")
        _refuse_leak(content[:kept], content[kept:], f"the validation part of {self.identity['name']}")
        return replace(self, train=self.train[:kept], test=self.train[kept:])


def _refuse_leak(train: str, test: str, what: str) -> None:
    starts = np.linspace(0, max(0, len(test) - PASSAGE), PASSAGES, dtype=int)
    share = np.mean([test[start : start + PASSAGE] in train for start in starts])
    require(
        len(test) < PASSAGE / 2 or share <= 0.05,
        f"About {share:.0%} of {what} is a copy of an earlier part of it, so a score on it would mean nothing. "
        "Remove the repeats.",
    )


def read_characters(path: Path, encodings: tuple[str, ...] = ("utf-8", "cp1252")) -> str:
    """A text file, in the encoding of its byte-order mark or else the first of `encodings` that fits. Never a guess."""
    from bs4 import UnicodeDammit  # slow to import

    require(content := path.read_bytes(), f"{path} is empty")
    decoded = UnicodeDammit(content, user_encodings=encodings)
    text = decoded.unicode_markup or ""
    is_known = decoded.original_encoding in (decoded.detector.sniffed_encoding, *encodings)
    require(
        "\0" not in text, f"{path} holds NUL characters, as UTF-16 without a byte-order mark does. Save it as UTF-8."
    )
    require(
        is_known and not decoded.contains_replacement_characters,
        f"{path} is not text in {' or '.join(encodings)}, nor in UTF-16 with a byte-order mark. Save it as UTF-8.",
    )
    return text


def as_text(name: str, content: str, official: bool = False) -> Text:
    require(len(content) >= MIN_CHARACTERS, f"{name} has {len(content)} characters; training needs {MIN_CHARACTERS:,}")
    characters, codes = np.unique(np.frombuffer(content.encode("utf-32-le"), np.uint32), return_inverse=True)
    fingerprint = hashlib.sha256(content.encode()).hexdigest()
    kept = int(0.9 * len(content))
    _refuse_leak(content[:kept], content[kept:], f"the last tenth of {name}")
    identity = {"name": name, "fingerprint": fingerprint, "layout": "text", "official": official}
    train, test = torch.from_numpy(codes.astype(np.int32)).tensor_split([kept])
    return Text([chr(code) for code in characters], train, test, identity)


def read_text(name: str, path: Path) -> Text:
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    return as_text(name, read_characters(path, ("utf-8",)).replace("\r\n", "\n"))
