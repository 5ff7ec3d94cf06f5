import io
import os
import pickle
import re
import tarfile
from functools import partial
from itertools import cycle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import encoded, labels_as_stored, parquet, picture, pixels, put

from uvit.data.catalogue import open_data
from uvit.system.errors import UvitError


def pngs(seeds):
    return [encoded(picture(seed)) for seed in seeds]


def contents(data, split):
    """The label of each picture, by its seed."""
    seeds = {np.asarray(picture(seed)).tobytes(): seed for seed in range(40)}
    found = [seeds[image.permute(1, 2, 0).numpy().tobytes()] for image in pixels(split)]
    return dict(zip(found, labels_as_stored(data, split).tolist(), strict=True))


def test_parquet_shards_with_the_hubs_column_names(tmp_path):
    top, write = tmp_path / "[x]/cifar100/data", partial(parquet, names=[*"xyz"], columns=("img", "fine_label"))
    write(top / "train-00001-of-00002.parquet", pngs([1]), [0])
    write(top / "validation-00000-of-00001.parquet", pngs([2]), [1])
    write(top / "test-00000-of-00001.parquet", pngs([3]), [-1])
    with pytest.raises(UvitError, match="1 of the 2 train shards"):
        open_data("cifar100", tmp_path / "[x]")
    write(top / "train-00000-of-00002.parquet", pngs([0]), [2])
    data = open_data("cifar100", tmp_path / "[x]")
    assert (contents(data, data.train), contents(data, data.test)) == ({0: 2, 1: 0}, {2: 1})
    write(top / "validation-00000-of-00001.parquet", pngs([4]), [1])
    data = open_data("cifar100", tmp_path / "[x]")
    assert contents(data, data.test) == {4: 1} and len(list(tmp_path.glob("cache/*/test/*"))) == 1
    put(top / "validation-00000-of-00001.parquet", "<html>Not found</html>")
    with pytest.raises(UvitError, match=r"validation-00000-of-00001\.parquet.* is damaged"):
        open_data("cifar100", tmp_path / "[x]")


def test_a_data_set_named_test(tmp_path):
    parquet(tmp_path / "test/train.parquet", pngs(range(32)), [0, 1] * 16)
    parquet(tmp_path / "test/test.parquet", pngs(range(32, 40)), [0, 1] * 4)
    data = open_data("test", tmp_path)
    assert contents(data, data.test) == {seed: seed % 2 for seed in range(32, 40)} and len(data.train) == 32


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, -1], "label -1"),
        ([[0], [1], [0, 1]], "one class for each image"),
        ([0.5, 1.0, 2.0], "one class for each"),
        ([0, 1, None], "without"),
    ],
)
def test_labels_that_are_no_class(tmp_path, labels, message):
    for offset, split in enumerate(("train", "test")):
        parquet(
            tmp_path / f"mine/{split}.parquet",
            pngs(range(3 * offset, 3 * offset + 3)),
            labels,
            columns=("image", "labels"),
        )
    with pytest.raises(UvitError, match=message):
        open_data("mine", tmp_path)


def members(seeds, endings=("png",)):
    found = {}
    for seed, ending in zip(seeds, cycle(endings)):
        fields = {"cls": b"%d" % (seed % 2), ending: pngs([seed])[0], "json": b'{"width": 24}'}
        found |= {f"n{seed}.{field}": content for field, content in fields.items()}
    return found


def archive(path, seeds=(), files=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as file:
        for name, content in (files or members(seeds)).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            file.addfile(member, io.BytesIO(content))
    return put(path, buffer.getvalue())


def test_webdataset_archives_are_the_same_data_as_parquet_and_stay_on_disk(tmp_path):
    for name, seeds in (("train-0000", range(10)), ("train-0002", range(20, 30)), ("validation-00", range(30, 40))):
        archive(tmp_path / f"wds/mine/imagenet1k-{name}.tar", seeds)
    with pytest.raises(UvitError, match="lacks some of its numbered train shards"):
        open_data("mine", tmp_path / "wds")
    archive(tmp_path / "wds/mine/imagenet1k-train-0001.tar", range(10, 20))
    data = open_data("mine", tmp_path / "wds")
    assert contents(data, data.train) == {seed: seed % 2 for seed in range(30)}
    assert len(pickle.dumps(data.train)) < len(b"".join(pngs(range(30)))) / 4, "the images are mapped, not held"
    assert contents(data, pickle.loads(pickle.dumps(data.test))) == {seed: seed % 2 for seed in range(30, 40)}
    for split, seeds in (("train", range(30)), ("test", range(30, 40))):
        parquet(tmp_path / f"mine/{split}.parquet", pngs(seeds), [seed % 2 for seed in seeds])
    assert open_data("mine", tmp_path).facts["fingerprint"] == data.facts["fingerprint"]


def alternating(path, seeds):
    parquet(path, pngs(seeds), [seed % 2 for seed in seeds])


def holds(top, seeds):
    data = open_data(top.name, top.parent)
    return len(data.train) == len(seeds) and contents(data, data.train) == {seed: seed % 2 for seed in seeds}


@pytest.mark.parametrize(
    "files",
    [
        members(range(12), ["JPEG"]),
        members(range(12), ["tiff"]),
        members(range(12), ["jpg", "PNG", "bmp"]),
        dict(sorted(members(range(12)).items(), key=lambda item: item[0][::-1])),
        members(range(12)) | {"README.md": b"Ours", "._n3.png": b"junk", "n11.seg.png": b"a mask", "n11.pth": b"?"},
    ],
    ids=["capitals", "tiff", "mixed endings", "in any order", "other members"],
)
def test_archives_as_people_pack_them(tmp_path, files):
    archive(tmp_path / "mine/train-0.tar", files=files)
    archive(tmp_path / "mine/val-0.tar", range(30, 34))
    assert holds(tmp_path / "mine", range(12))


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole, at: whole[:at],
        lambda whole, at: whole[: at + 100],
        lambda whole, at: whole[: at + 2000],
        lambda whole, at: whole[:at].ljust(len(whole), b"\0"),
        lambda whole, at: whole[:at] + bytes(4096) + whole[at + 4096 :],
        lambda whole, at: whole[:at] + b"?" * 512 + whole[at + 512 :],
        lambda whole, at: b"",
    ],
    ids=["cut between samples", "in a header", "in an image", "blank end", "blank middle", "bad header", "empty"],
)
def test_a_damaged_archive_is_refused_by_name(tmp_path, damage):
    archive(tmp_path / "mine/train-0.tar", range(4))
    shard = archive(tmp_path / "mine/train-1.tar", range(4, 24))
    with tarfile.open(shard) as opened:
        middle = opened.getmember("n14.cls").offset
    put(shard, damage(shard.read_bytes(), middle))
    with pytest.raises(UvitError, match=r"train-1\.tar is damaged"):
        open_data("mine", tmp_path)


def test_a_sample_without_its_class_is_refused_by_name(tmp_path):
    archive(tmp_path / "mine/train-0.tar", files=members(range(8)) | {"n8.png": pngs([8])[0]})
    with pytest.raises(UvitError, match=r"train-0\.tar.* n8\.png needs both"):
        open_data("mine", tmp_path)


@pytest.mark.parametrize(
    "name",
    ["train2.parquet", "train (1).parquet", "test_b.parquet", "more.parquet", "b/0.parquet", "train-1.parquet.part"],
)
def test_no_shard_is_left_out_in_silence(tmp_path, name):
    for file, seeds in (("train", range(8)), ("test", range(8, 12)), ("unlabeled-0", range(12, 16))):
        alternating(tmp_path / f"mine/{file}.parquet", seeds)
    assert holds(tmp_path / "mine", range(8))
    alternating(tmp_path / "mine" / name, range(16, 20))
    with pytest.raises(UvitError, match=re.escape(name)):
        open_data("mine", tmp_path)


@pytest.mark.parametrize(
    "parts",
    [
        ("train1.parquet", "train2.parquet"),
        ("train.parquet/part.0.parquet", "train.parquet/part.1.parquet"),
        ("train.parquet/part-00000-5fa1-c000.snappy.parquet", "train.parquet/part-00003-be77-c000.snappy.parquet"),
    ],
    ids=["numbered", "dask", "spark"],
)
def test_a_split_in_parts(tmp_path, parts):
    for name, seeds in zip((*parts, "val.parquet/part.0.parquet"), np.arange(12).reshape(3, 4).tolist(), strict=True):
        alternating(tmp_path / "mine" / name, seeds)
    put(tmp_path / "mine/val.parquet/_SUCCESS", "")
    assert holds(tmp_path / "mine", range(8))


def test_columns_that_are_not_read_may_be_of_any_type(tmp_path):
    alternating(tmp_path / "mine/test.parquet", range(8, 12))
    tags = pa.array([[("lens", 35)]] * 8, pa.map_(pa.string(), pa.int32()))
    pq.write_table(
        pa.table({"tags": tags, "label": [0, 1] * 4, "image": pngs(range(8))}), tmp_path / "mine/train.parquet"
    )
    assert holds(tmp_path / "mine", range(8))


@pytest.mark.parametrize("left", [0, 0.5, None], ids=["emptied", "cut", "deleted"])
def test_a_damaged_cache_is_made_again(tmp_path, left):
    alternating(tmp_path / "mine/train.parquet", range(8))
    alternating(tmp_path / "mine/test.parquet", range(8, 12))
    open_data("mine", tmp_path)
    (copy,) = tmp_path.glob("cache/*/train/**/*.arrow")
    copy.unlink() if left is None else os.truncate(copy, int(left * copy.stat().st_size))
    assert holds(tmp_path / "mine", range(8))
    written = copy.stat().st_mtime_ns
    assert holds(tmp_path / "mine", range(8)) and copy.stat().st_mtime_ns == written
