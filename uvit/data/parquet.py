"""Parquet files in the Hugging Face hub's convention, in one file a split or in shards."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from uvit.data.folders import EVALUATION_NAMES
from uvit.data.images import decode, is_hidden
from uvit.data.splits import Data, Split, require_memory
from uvit.errors import UvitError, require

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "fine_label", "labels")


class EncodedSplit(Split):
    def __init__(self, title: str, encoded: pa.ChunkedArray, labels: list[int]) -> None:
        self.title, self.encoded, self.labels = title, encoded, torch.tensor(labels)

    def name(self, index: int) -> str:
        return f"row {index} of {self.title}"

    def image(self, index: int) -> Tensor:
        return decode(self.encoded[index].as_py(), self.name(index))

    def content(self) -> Iterator[Any]:
        return (value.as_buffer() for value in self.encoded)


def _shards(folder: Path, split: str) -> list[Path]:
    """`train.parquet`, `data/train-00000-of-00002.parquet` or `default/train/0000.parquet`."""
    files = [file for depth in ("", "*/", "*/*/") for file in folder.glob(f"{depth}*.parquet")]
    files = [file for file in files if not any(is_hidden(part) for part in file.relative_to(folder).parts)]
    shards = sorted(file for file in files if split in (file.stem.split("-")[0], file.parent.name))
    folders = sorted({str(file.parent) for file in shards})
    require(len(folders) < 2, f"{folder} holds several {split} sets, in {' and '.join(folders)}. Keep one there.")
    if shards and (numbered := re.search(r"-\d+-of-(\d+)", shards[0].stem)):
        require(len(shards) == int(numbered[1]), f"{folder} has {len(shards)} of the {int(numbered[1])} {split} shards")
    return shards


def _read(shards: list[Path]) -> tuple[pa.ChunkedArray, list[Any], list[str] | None]:
    chunks, labels, names = [], [], None
    for shard in shards:
        try:
            schema = pq.read_schema(shard)
            image, label = (
                next((n for n in known if n in schema.names), None) for known in (IMAGE_COLUMNS, LABEL_COLUMNS)
            )
            require(image and label, f"{shard} needs the columns image and label; it has {', '.join(schema.names)}")
            table = pq.ParquetFile(shard).read([image, label]).flatten()
            encoded = table[image if image in table.column_names else f"{image}.bytes"].cast(pa.large_binary())
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        except (pa.ArrowException, OSError, KeyError, json.JSONDecodeError) as error:
            raise UvitError(f"{shard} is damaged or is not Parquet with images ({error}). Fetch it again.") from error
        require(not encoded.null_count + table[label].null_count, f"{shard} has rows without image bytes or a label")
        chunks += encoded.chunks
        labels += table[label].to_pylist()
        names = features.get(label, {}).get("names")
    require(labels, f"{shards[0]} has no rows")
    return pa.chunked_array(chunks), labels, names


def read_parquet(folder: Path) -> Data | None:
    train = _shards(folder, "train")
    if not train:
        return None
    test = next(filter(None, (_shards(folder, name) for name in EVALUATION_NAMES)), [])
    require(test, f"{folder} has train.parquet but no Parquet file named {', '.join(EVALUATION_NAMES)}")
    size = sum(shard.stat().st_size for shard in train + test)
    require_memory(size, f"The Parquet files in {folder}", "Unpack them into class folders, which are read in place.")
    read = _read(train), _read(test)
    _, train_labels, names = read[0]
    values = list(range(len(names))) if names else sorted(set(train_labels))
    index = {value: position for position, value in enumerate(values)}
    splits = []
    for shards, (encoded, labels, own_names) in zip((train, test), read, strict=True):
        require(own_names in (None, names), f"{shards[0]} names its classes differently from {train[0]}")
        unknown = next((label for label in labels if label not in index), None)
        require(unknown is None, f"{shards[0]} has the label {unknown!r}, which is no class of the training set")
        splits.append(EncodedSplit(f"{folder.name}/{shards[0].name}", encoded, [index[label] for label in labels]))
    lossy = read[0][0][0].as_py().startswith(b"\xff\xd8")
    return Data(names or [str(value) for value in values], splits[0], splits[1], "JPEG Parquet" if lossy else "Parquet")
