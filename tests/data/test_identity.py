import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from harness import class_folders, encoded, parquet, picture, pixels, put

from uvit.data import digests
from uvit.data.catalogue import locate, open_data
from uvit.system.errors import MissingData, UvitError


def fingerprint(name, folder):
    return open_data(name, folder).facts["fingerprint"]


def test_container_order_and_numbering_do_not_count(tmp_path):
    root, names = class_folders(tmp_path / "a/mine", kind="bmp"), ["red", "blue", "green"]
    for split in ("train", "val"):
        files = sorted(root.glob(f"{split}/*/*"), reverse=True)
        rows, labels = [file.read_bytes() for file in files], [names.index(file.parent.name) for file in files]
        parquet(tmp_path / f"b/mine/{split}.parquet", rows, labels, names)
    class_folders(tmp_path / "c/mine")
    first, *others = (open_data("mine", tmp_path / copy) for copy in "abc")
    for other in others:
        assert (other.facts["fingerprint"], other.classes) == (first.facts["fingerprint"], first.classes)
        assert torch.equal(pixels(other.train), pixels(first.train)) and torch.equal(
            other.test.labels, first.test.labels
        )


@pytest.mark.parametrize(("name", "same"), [("mine", False), ("cifar10", True)])
def test_class_names_count_only_outside_the_catalogue(tmp_path, name, same):
    class_folders(tmp_path / "a" / name)
    class_folders(tmp_path / "b" / name, classes=("z_blue", "Green", "red"))
    assert (fingerprint(name, tmp_path / "a") == fingerprint(name, tmp_path / "b")) == same


def test_the_cache_saves_reading_and_notices_an_edit_that_keeps_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "CHUNK", 2)
    file = class_folders(tmp_path / "mine", kind="bmp") / "val/red/2.bmp"
    before, stat = fingerprint("mine", tmp_path), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr(digests, "image_digest")
        assert fingerprint("mine", tmp_path) == before
    next(tmp_path.glob("cache/*/digests.npz")).write_bytes(b"PK\x03\x04 cut short")
    assert fingerprint("mine", tmp_path) == before
    put(file, encoded(picture(99), "BMP"))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file.stat().st_size == stat.st_size and fingerprint("mine", tmp_path) != before


def test_a_validation_split_may_share_a_few_images_but_not_be_a_copy(tmp_path):
    root = class_folders(tmp_path / "imagenette")
    shutil.copy(root / "train/red/2.png", root / "val/red/shared.png")
    assert not open_data("imagenette", tmp_path).facts["official"]
    shutil.rmtree(root / "val")
    shutil.copytree(root / "train", root / "val")
    with pytest.raises(UvitError, match="24 of the 24 evaluation images of imagenette are copies"):
        open_data("imagenette", tmp_path)


def test_with_no_validation_split_a_fixed_tenth_of_each_class_is_held_out(tmp_path):
    root = class_folders(tmp_path / "mine", train=90, test=0)
    shutil.copytree(root / "train", tmp_path / "bare/mine")
    with pytest.warns(UserWarning, match="no validation split"):
        data, bare = open_data("mine", tmp_path), open_data("mine", tmp_path / "bare")
    assert data.test.labels.bincount().tolist() == [3, 3, 3] and len(data.train) == 81
    assert data.facts["fingerprint"] == bare.facts["fingerprint"] and "held out" in data.facts["layout"]
    assert not {data.train.name(index) for index in range(81)} & {data.test.name(index) for index in range(9)}


def test_splits_under_other_names_are_not_taken_for_classes(tmp_path):
    class_folders(tmp_path / "a", names=("seg_train", "seg_test"))
    with pytest.raises(MissingData):
        open_data("a", tmp_path)
    class_folders(tmp_path / "b", names=("train", "testing"))
    with pytest.raises(UvitError, match="has testing, but none of val"):
        open_data("b", tmp_path)


def test_a_name_and_a_path_find_the_same_folder(tmp_path, monkeypatch):
    (tmp_path / "data/pets").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for given in ("pets", "pets/", "./pets", "data/pets", str(tmp_path / "data/pets")):
        assert locate(given, tmp_path / "data") == ("pets", tmp_path / "data")
    assert locate(str(tmp_path / "data/pets"), tmp_path / "other") == ("pets", tmp_path / "data")


def test_a_failing_disk_is_an_error_and_is_not_remembered_as_a_corrupt_image(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "CHUNK", 2)
    flaky, read_bytes = class_folders(tmp_path / "mine") / "train/red/2.png", Path.read_bytes

    def failing(path):
        if path == flaky:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read_bytes(path)

    with monkeypatch.context() as patch, pytest.raises(UvitError, match=r"^train/red/2\.png cannot be read: [^\n]*$"):
        patch.setattr(Path, "read_bytes", failing)
        open_data("mine", tmp_path)
    assert len(open_data("mine", tmp_path).train) == 24
