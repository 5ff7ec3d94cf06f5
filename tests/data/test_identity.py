import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import class_folders, encoded, parquet, picture, pixels, put

from uvit.data import digests
from uvit.data.catalogue import CATALOGUE, locate, open_data
from uvit.data.randomness import Stream, permutation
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


def with_repeats(root, train, repeats):
    class_folders(root, train=train)
    for copy in range(repeats):
        shutil.copy(root / f"train/blue/{3 * (copy % 8)}.png", root / f"train/blue/copy {copy}.png")
    return open_data(root.name, root.parent)


@pytest.mark.parametrize("name", ["mine", "cifar10"])
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_the_copies_of_an_oversampled_image_stay_on_one_side_of_the_validation_split(tmp_path, name, share):
    data = with_repeats(tmp_path / name, train=60, repeats=40)
    divided = data.held_out(share)
    kept, held = ({image.numpy().tobytes() for image in pixels(part)} for part in (divided.train, divided.test))
    assert not kept & held and len(held) == 60 * share and len(divided.train) + len(divided.test) == 100


def test_records_made_with_copies_on_both_sides_are_of_another_copy_of_the_data(tmp_path, monkeypatch):
    facts = with_repeats(tmp_path / "mine", train=60, repeats=40).facts
    monkeypatch.setattr("uvit.data.identity.FEW_REPEATS", 1)
    assert fingerprint("mine", tmp_path) != facts["fingerprint"] and "formerly" not in facts


def test_a_few_repeats_and_those_of_a_published_set_leave_the_split_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setitem(CATALOGUE, "svhn", replace(CATALOGUE["svhn"], train_images=100))
    for data in (with_repeats(tmp_path / "mine", 299, repeats=1), with_repeats(tmp_path / "svhn", 60, repeats=40)):
        order = permutation(Stream.HOLDOUT, size=len(data.train))
        assert data.held_out(0.1).test.indices.tolist() == sorted(order[: len(order) // 10])


def story(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("abcde \n"), length))


@pytest.mark.parametrize(
    "text",
    [f"{story(0, 9000)}{story(0, 9000)}Finis", story(0, 18000) + story(0, 500) + story(1, 1500)],
    ids=["a book twice", "a chapter again"],
)
def test_text_that_ends_in_what_it_trains_on_is_refused(tmp_path, text):
    put(tmp_path / "mine/input.txt", text)
    with pytest.raises(UvitError, match="of the last tenth of mine is a copy"):
        open_data("mine", tmp_path)


def test_the_validation_part_of_a_text_may_not_be_a_copy_either(tmp_path):
    put(tmp_path / "mine/input.txt", story(0, 9000) * 2 + story(1, 2000))
    with pytest.raises(UvitError, match="100% of the validation part of mine is a copy"):
        open_data("mine", tmp_path).held_out(0.1)
