"""Parquet and WebDataset shards, which Hugging Face `datasets` copies once into Arrow files that are memory-mapped."""

import errno
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from uvit.data.images import EXTENSIONS, is_hidden
from uvit.data.splits import file_state
from uvit.system.errors import UvitError, require
from uvit.system.storage import locked, write_atomically

IMAGE_FIELDS = ("image", "img", *(extension[1:] for extension in EXTENSIONS))  # of a sample, the first it has


def _members_by_sample(archive: tarfile.TarFile) -> list[dict[str, tarfile.TarInfo]]:
    """A sample's members share their name up to its first dot; what follows that names the field."""
    samples: list[dict[str, tarfile.TarInfo]] = []
    latest: dict[tuple[Path, str], dict[str, tarfile.TarInfo]] = {}
    for member in archive:
        path = Path(member.name)
        key, _, field = path.name.partition(".")
        if member.isdir() or any(map(is_hidden, path.parts[-2:])):
            continue
        if (sample := latest.get((path.parent, key))) is None or field.lower() in sample:
            samples.append(sample := {})
            latest[path.parent, key] = sample
        sample[field.lower()] = member
    return samples


def _samples(shards: list[Path]) -> Iterator[dict[str, Any]]:
    """`datasets`' own reader wants the same endings in every sample, and takes a cut archive for a whole one."""
    archive: Any
    for shard in shards:
        try:
            with tarfile.open(shard) as archive:
                samples = _members_by_sample(archive)
                # A whole archive ends in two blocks of zeros, padded to a record.
                archive.fileobj.seek(archive.offset)
                end = archive.fileobj.read(longest := tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE)
                require(0 < len(end) < longest and not any(end), "it is cut short, or a part of it is blank")
                for sample in samples:
                    image = next((sample[field] for field in IMAGE_FIELDS if field in sample), None)
                    if image or "cls" in sample:
                        name = (image or sample["cls"]).name
                        require(image and "cls" in sample, f"the sample {name} needs both an image and a .cls file")
                        label = int(archive.extractfile(sample["cls"]).read())
                        yield {"image": archive.extractfile(image).read(), "label": label}
        except (tarfile.TarError, OSError, EOFError, KeyError, ValueError) as error:
            raise UvitError(f"{shard} is damaged or cannot be read: {str(error).splitlines()[0]}") from error


def _convert(shards: list[Path], schema: Any, folder: Path) -> None:
    import datasets  # slow to import
    from datasets.data_files import DataFilesDict, DataFilesList
    from datasets.packaged_modules.parquet.parquet import Parquet

    if sum(shard.stat().st_size for shard in shards) < 2**30:
        datasets.disable_progress_bars()
    features = datasets.Features.from_arrow_schema(schema)
    if shards[0].suffix == ".tar":
        datasets.Dataset.from_generator(_samples, features, str(folder), gen_kwargs={"shards": shards})
    else:
        # Not load_dataset: it would tell the hub of each use, and read brackets in a path as a pattern.
        files = DataFilesDict(train=DataFilesList([str(shard.absolute()) for shard in shards], [()] * len(shards)))
        Parquet(cache_dir=str(folder), data_files=files, features=features, columns=schema.names).download_and_prepare()


def _arrow_files(folder: Path) -> tuple[list[Path], bytes]:
    files = sorted(folder.rglob("*.arrow"))
    return files, b"".join(file_state(file.stat()) for file in files)


def cached_copy(shards: list[Path], schema: Any, folder: Path) -> list[Path]:
    """Arrow files in `folder` with the columns of `schema`. They are made again if they were changed or lost."""
    seal = folder / "written"
    with locked(folder.parent.with_suffix(".lock")):
        files, state = _arrow_files(folder)
        with suppress(OSError):
            if files and seal.read_bytes() == state:
                return files
        shutil.rmtree(folder.parent, ignore_errors=True)  # with the copies of earlier shards
        try:
            _convert(shards, schema, folder)
        except Exception as error:  # pyarrow and datasets each have their own
            cause = error.__cause__ or error
            if isinstance(cause, UvitError):
                raise cause from None
            is_full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            require(
                not (is_full or "disk space" in str(cause)),
                f"There is no room in {folder.parent} for a copy of the shards. UVIT_CACHE_DIR names another folder.",
            )
            reason = str(cause).strip().partition("\n")[0]
            raise UvitError(f"{shards[0]}, or a shard beside it, is damaged or cannot be read: {reason}") from error
        files, state = _arrow_files(folder)
        write_atomically(seal, state)
    return files
