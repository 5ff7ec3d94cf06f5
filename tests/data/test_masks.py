import numpy as np
import pandas as pd
import pytest
from harness import asked, encoded, execute, picture, put
from PIL import Image
from sklearn.metrics import confusion_matrix

from uvit.cli.flags import SegmentOptions
from uvit.data.catalogue import open_data
from uvit.data.masks import Masks
from uvit.system.errors import MissingData, UvitError

TRUTH = np.tri(20, 24, dtype=np.uint8)


def grey(values):
    return Image.fromarray(np.asarray(values, np.uint8))


def one_pair(root, mask, name="a b.png"):
    put(root / "mine/images/a b.JPG", encoded(picture(0), "JPEG"))
    put(root / "mine/masks" / name, mask)
    put(root / "mine/masks/._a b.png", "junk")
    ((_, found),) = Masks("mine", root).pairs()
    return found.numpy()


def white_first():
    image = grey(1 - TRUTH)
    image.putpalette([255, 255, 255, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    "mask",
    [
        encoded(grey(255 * TRUTH)),
        encoded(grey(TRUTH)),
        encoded(Image.fromarray(TRUTH > 0)),
        encoded(Image.fromarray(TRUTH * np.uint16(65535))),
        encoded(grey(255 * TRUTH), "JPEG"),
        encoded(grey(255 * TRUTH).convert("RGBA")),
        encoded(grey(TRUTH[..., None] * [128, 0, 0])),
        encoded(grey(TRUTH[..., None] * [0, 0, 0, 255])),
        encoded(white_first()),
    ],
    ids=["grey", "0 and 1", "1-bit", "16-bit", "jpeg", "opaque", "red", "alpha", "palette"],
)
def test_masks_as_people_save_them(tmp_path, mask):
    assert np.array_equal(one_pair(tmp_path, mask), TRUTH)


def test_void_pixels_stay_void(tmp_path):
    values = np.where(np.eye(20, 24), 255, TRUTH)
    assert np.array_equal(one_pair(tmp_path, encoded(grey(values))), values)


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [
        (encoded(grey(TRUTH)), "other.png", "2 are alone: images/a b.JPG, masks/other.png"),
        (encoded(grey(TRUTH.T)), "a b.png", "is 20 × 24 px, but its image 24 × 20"),
        (encoded(grey(TRUTH + TRUTH[::-1] + 1)), "a b.png", "3 different values"),
        (encoded(picture(1)), "a b.png", "not a mask of one foreground"),
        (encoded(grey(TRUTH))[:60], "a b.png", "a b.png cannot be read"),
    ],
    ids=["unpaired", "turned", "three classes", "a photograph", "cut short"],
)
def test_a_wrong_mask_is_refused_by_name(tmp_path, mask, name, message):
    with pytest.raises(UvitError, match=message):
        one_pair(tmp_path, mask, name)


def test_a_missing_mask_set_says_what_was_looked_for(tmp_path):
    with pytest.raises(MissingData, match="folders images and masks"):
        Masks("ecssd", tmp_path)


def test_images_and_masks_are_not_taken_for_two_classes(tmp_path):
    one_pair(tmp_path, encoded(grey(TRUTH)))
    with pytest.raises(MissingData, match="holds images and masks, not classes"):
        open_data("mine", tmp_path)


def test_records_hold_each_images_scores_in_the_order_of_their_content(tmp_path):
    masks = [np.tri(224, k=offset, dtype=np.uint8) for offset in (-90, 0, 40, 120)]
    records = []
    for copy, names in (("one", "abcd"), ("two", "dbac")):
        for seed, (name, mask) in enumerate(zip(names, masks, strict=True)):
            put(tmp_path / copy / f"ecssd/images/{name}.png", encoded(picture(seed, (16, 16))))
            put(tmp_path / copy / f"ecssd/masks/{name}.png", encoded(grey(255 * mask)))
        job = asked(SegmentOptions, dataset="ecssd", baseline="blob")
        records.append(execute(job, tmp_path / copy / "results", tmp_path / copy))
    assert records[0].name == records[1].name and records[0].details == records[1].details

    bell = np.exp(-0.5 * np.linspace(-2, 2, 224) ** 2)
    blob = np.outer(bell, bell).ravel()
    rows = pd.DataFrame(records[0].details["per_image"])
    expected = [confusion_matrix(mask.ravel(), blob > blob.mean()).ravel().tolist() for mask in masks]
    assert sorted(rows[["tn", "fp", "fn", "tp"]].to_numpy().tolist()) == sorted(expected)
    total = rows.sum()
    miou = sum(hits / (hits + total.fp + total.fn) for hits in (total.tp, total.tn)) / 2
    scores = {"pixel_acc": (total.tp + total.tn) / 4 / 224**2, "miou": miou, "map": rows.ap.mean(), "evaluated": 4}
    assert records[0].metrics == pytest.approx(scores, abs=1e-5)
