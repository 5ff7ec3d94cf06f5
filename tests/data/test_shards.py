import io
import pickle
import tarfile
from functools import partial

import numpy as np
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


def archive(path, seeds):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as file:
        for seed in seeds:
            for suffix, content in (("cls", b"%d" % (seed % 2)), ("png", *pngs([seed])), ("json", b'{"width": 24}')):
                member = tarfile.TarInfo(f"n{seed}.{suffix}")
                member.size = len(content)
                file.addfile(member, io.BytesIO(content))
    put(path, buffer.getvalue())


def test_webdataset_archives_are_the_same_data_as_parquet_and_stay_on_disk(tmp_path):
    for name, seeds in (("train-0000", range(10)), ("train-0002", range(20, 30)), ("validation-00", range(30, 40))):
        archive(tmp_path / f"wds/mine/imagenet1k-{name}.tar", seeds)
    with pytest.raises(UvitError, match="lacks some of its numbered train shards"):
        open_data("mine", tmp_path / "wds")
    archive(tmp_path / "wds/mine/imagenet1k-train-0001.tar", range(10, 20))
    data = open_data("mine", tmp_path / "wds")
    assert contents(data, data.train) == {seed: seed % 2 for seed in range(30)}
    assert len(pickle.dumps(data.train)) < len(b"".join(pngs(range(30)))) / 4, "the images are mapped, not held"
    for split, seeds in (("train", range(30)), ("test", range(30, 40))):
        parquet(tmp_path / f"mine/{split}.parquet", pngs(seeds), [seed % 2 for seed in seeds])
    assert open_data("mine", tmp_path).facts["fingerprint"] == data.facts["fingerprint"]
