import hashlib
import io
import os
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import count

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from harness import class_folders, encoded, labels_as_stored, parquet, picture, pixels, put
from PIL import Image
from torchvision import datasets
from torchvision.transforms.v2 import functional as TF

from uvit.cli import commands as cli
from uvit.data.catalogue import open_data
from uvit.data.images import Crop, decode
from uvit.data.masks import Masks
from uvit.report import load_photos
from uvit.system.errors import BadImage, MissingData, UvitError

SEEDS = count()
GREY = Image.new("RGB", (6, 4), (128, 128, 128))


def new_png():
    return encoded(picture(next(SEEDS)))


def listing(data, part="test"):
    split = getattr(data, part)
    return {
        split.name(index).rpartition("/")[2]: int(label) for index, label in enumerate(labels_as_stored(data, split))
    }


@pytest.mark.parametrize(
    "content",
    [
        encoded(GREY.convert("L"), "JPEG"),
        encoded(GREY.convert("CMYK"), "JPEG"),
        encoded(GREY, "JPEG", progressive=True),
        encoded(GREY.quantize()),
        encoded(GREY.convert("RGBA")),
        encoded(GREY.convert("LA")),
        encoded(Image.fromarray(np.full((4, 6), 128 * 256, np.uint16))),
        encoded(GREY, "WEBP", lossless=True),
        encoded(Image.fromarray(np.full((4, 6), 0.5, np.float32)), "TIFF"),
        encoded(Image.fromarray(np.full((4, 6), 128 * 256, np.uint16)), "TIFF"),
    ],
    ids=["grey", "cmyk", "progressive", "palette", "alpha", "grey-alpha", "16-bit", "webp", "float", "16-bit tiff"],
)
def test_ordinary_images_decode_whatever_their_name(tmp_path, content):
    image = decode(put(tmp_path / "é x.JPEG", content), "x")
    assert image.shape == (3, 4, 6) and (image.int() - 128).abs().max() <= 2


def test_a_huge_image_is_refused_from_its_header():
    with pytest.raises(BadImage, match="limit of 100,000,000 pixels"):
        decode(b"P5 10001 10000 255\n", "huge")


def test_phone_photos_come_upright(tmp_path):
    image, exif = Image.new("RGB", (40, 40)), Image.Exif()
    image.paste("white", (0, 0, 20, 40))
    exif[0x0112] = 6  # the stored left edge is the top
    put(tmp_path / "IMG 1.JPG", encoded(image, "JPEG", exif=exif))
    put(tmp_path / "._IMG 1.JPG", "junk")
    (photo,) = load_photos(tmp_path, 40).values()
    assert photo[:, :15].min() > 240 and photo[:, 25:].max() < 15
    put(tmp_path / "IMG 2.HEIC", "")
    with pytest.raises(UvitError, match="Export them as JPEG"):
        load_photos(tmp_path, 40)


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "test"])
def test_class_folders_share_one_map_and_skip_hidden_files(tmp_path, name):
    for path in ("train/a/1.png", "train/b é/2 x.PNG", "train/c/deep/3.jpg", f"{name}/c/4.png"):
        put(tmp_path / "mine" / path, new_png())
    for path in ("train/a/._1.png", "train/.ipynb_checkpoints/5.png", "train/a/.cache/6.png", "train/a/Thumbs.db"):
        put(tmp_path / "mine" / path, "junk")
    data = open_data("mine", tmp_path)
    assert sorted(data.classes) == ["a", "b é", "c"]
    assert (listing(data, "train"), listing(data)) == ({"1.png": 0, "2 x.PNG": 1, "3.jpg": 2}, {"4.png": 2})


def flat_imagenet(top, nesting=""):
    for path in ("train/n01440764/1.JPEG", "train/n01443537/2.JPEG", "val/v 1.JPEG", "val/v_2.JPEG"):
        put(top / nesting / path, new_png())


@pytest.mark.parametrize(
    "text",
    [
        "v 1.JPEG 1\nv_2.JPEG 0\n",
        "\ufeffv 1.JPEG n01443537\r\n\r\nv_2.JPEG n01440764",
        "file;label\nv_2.JPEG;0\nv 1.JPEG;1\n;\n",
        ",image,label,note\n0,v 1.JPEG,1,checked\n1,v_2.JPEG,0,\n",
        "label,image\nn01443537,v 1.JPEG\nn01440764,v_2.JPEG\n",
        'image,label\n"v 1.JPEG","n01443537"\nv_2.JPEG, n01440764\n',
        "filename,fold,label\nv 1.JPEG,0,1\nv_2.JPEG,1,0\n",
        "file,label\nv 1.JPEG,1.0\nv_2.JPEG,0.0\n",
        "fold|file|breed\n0|v 1.JPEG|n01443537\n1|v_2.JPEG|n01440764\n",
        "file,label,note\nv 1.JPEG,1,caf\xe9 cr\xe8me\nv_2.JPEG,0,\n".encode("cp1252"),
        "val/v 1.JPEG\t1\nval\\v_2.JPEG\t0\n".encode("utf-16"),
    ],
)
def test_label_files_as_people_save_them(tmp_path, text):
    flat_imagenet(tmp_path / "imagenet")
    put(tmp_path / "imagenet/val.txt", text)
    assert listing(open_data("imagenet1k", tmp_path)) == {"v 1.JPEG": 1, "v_2.JPEG": 0}


def test_kaggle_imagenet_in_the_data_folder_itself(tmp_path):
    flat_imagenet(tmp_path, "ILSVRC/Data/CLS-LOC")
    rows = "ImageId,PredictionString\nv_2,n01440764 85 1 499 272 \nv 1,n01443537 1 2 3 4 n01443537 5 6 7 8\n"
    put(tmp_path / "LOC_val_solution.csv", rows)
    data = open_data("imagenet1k", tmp_path)
    assert listing(data) == {"v 1.JPEG": 1, "v_2.JPEG": 0} and not data.facts["official"]


@pytest.mark.parametrize("train", ["data_256", "data_large_standard", "easyformat"])
def test_places365(tmp_path, train):
    top, names = tmp_path / "places365", ["/a/airfield", "/a/apartment_building/outdoor", "/z/zen_garden/outdoor"]
    classes = ["airfield", "apartment_building-outdoor", "zen_garden-outdoor"]
    if train == "easyformat":
        for path in [*(f"train/{name}/{i}.jpg" for i, name in enumerate(classes)), f"val/{classes[2]}/v.jpg"]:
            put(top / "places365_standard" / path, new_png())
    else:
        put(top / "categories_places365.txt", "".join(f"{name} {i}\r\n" for i, name in enumerate(names)))
        put(top / "places365_train_standard.txt", "".join(f"{name}/{i}.jpg {i}\n" for i, name in enumerate(names)))
        put(top / "places365_val.txt", "v.jpg 2\n\n")
        for path in [*(f"{train}{name}/{i}.jpg" for i, name in enumerate(names)), "val_256/v.jpg"]:
            put(top / path, new_png())
    data = open_data("places365", tmp_path)
    assert sorted(data.classes) == classes and data.train.image(1).shape == (3, 20, 24)
    assert (listing(data, "train"), listing(data)) == ({"0.jpg": 0, "1.jpg": 1, "2.jpg": 2}, {"v.jpg": 2})


@pytest.mark.parametrize("names", [("train", "train_mini", "val"), ("2021_train", "2021_train_mini", "2021_valid")])
def test_inaturalist_never_takes_the_mini_split_unasked(tmp_path, names):
    species = ("00000_Animalia_A_B_C_D_E_f", "00001_Plantae_A_B_C_D_E_f")
    class_folders(tmp_path / "inat2021", 4, 2, names[1:], species)
    with pytest.raises(MissingData):
        open_data("inat2021", tmp_path)
    class_folders(tmp_path / "inat2021", 6, 2, names[::2], species)
    assert [len(open_data(name, tmp_path).train) for name in ("inat2021", "inat2021_mini")] == [6, 4]


def test_a_bare_name_of_a_folder_here_is_told_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(class_folders(tmp_path / "pets").parent)
    with pytest.raises(MissingData, match=r"write \./pets"):
        open_data("pets", tmp_path / "data")


def test_a_missing_set_says_what_where_and_how(tmp_path):
    class_folders(tmp_path / "cifar100")
    with pytest.raises(MissingData) as raised:
        open_data("cifar10", tmp_path)
    assert all(part in str(raised.value) for part in ("cifar-10-batches-py", str(tmp_path), "uvit download cifar10"))


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Publishes bytes on a loopback server, and gives their address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield lambda name, content: f"http://127.0.0.1:{server.server_port}/{put(tmp_path / 'served' / name, content).name}"
    server.shutdown()
    server.server_close()


def archived(folder, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def official_release(name, pixels, serve):
    """torchvision's reader, and the attributes that point it at our small release. The labels are 0 and 3."""
    if name == "svhn":
        buffer = io.BytesIO()
        scipy.io.savemat(buffer, {"X": pixels.transpose(2, 3, 1, 0), "y": np.array([[10], [3]], np.uint8)})
        files = {split: f"{split}_32x32.mat" for split in ("train", "test")}
        content = buffer.getvalue()
        return datasets.SVHN, {"split_list": {s: [serve(f, content), f, md5(content)] for s, f in files.items()}}
    if name == "stl10":
        reader, stored = datasets.STL10, {"X": pixels.transpose(0, 1, 3, 2).tobytes(), "y": bytes([1, 4])}
        files = {f"{split}_{part}.bin": stored[part] for split in ("train", "test") for part in "Xy"}
        files["class_names.txt"], settings = b"a\nb\nc\nd\n", {}
    else:
        reader = getattr(datasets, name.upper())
        batch = pickle.dumps({"data": pixels.reshape(2, -1), "labels" if name == "cifar10" else "fine_labels": [0, 3]})
        files = {"train": batch, "test": batch, reader.meta["filename"]: pickle.dumps({reader.meta["key"]: [*"abcd"]})}
        settings = {"meta": reader.meta | {"md5": md5(files[reader.meta["filename"]])}}
    for split in ("train", "test"):
        settings[f"{split}_list"] = [[file, md5(content)] for file, content in files.items() if file.startswith(split)]
    if name == "stl10":  # listed, but neither here nor needed
        settings["train_list"].append(["unlabeled_X.bin", md5(b"unread")])
    archive = archived(reader.base_folder, files)
    return reader, settings | {"url": serve(reader.filename, archive), "tgz_md5": md5(archive)}


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "stl10"])
def test_official_files_download_and_load(tmp_path, monkeypatch, serve, name):
    side = 96 if name == "stl10" else 32
    images = np.random.default_rng(0).integers(0, 256, (2, 3, side, side), dtype=np.uint8)
    reader, settings = official_release(name, images, serve)
    monkeypatch.setattr("uvit.data.identity._refuse_leak", lambda *_: None)  # one batch serves both splits here
    for attribute, value in settings.items():
        monkeypatch.setattr(reader, attribute, value)
    cli.download(name, tmp_path / "data")
    for folder in (tmp_path / "data", tmp_path / "data" / name):  # our layout, and torchvision's
        data = open_data(name, folder)
        labels = labels_as_stored(data, data.test)
        assert data.facts["official"] and sorted(labels.tolist()) == [0, 3]
        assert np.array_equal(pixels(data.test)[labels.argsort()], images)
    # The same pixels as PNG files, in other classes' order and under other names, are the same data set.
    for split in ("train", "test"):
        rows = [encoded(Image.fromarray(image.transpose(1, 2, 0))) for image in images[::-1]]
        parquet(tmp_path / f"hub/{name}/{split}.parquet", rows, [1, 2], names=[*"abcdefghij"][: len(data.classes)])
    assert open_data(name, tmp_path / "hub").facts["fingerprint"] == data.facts["fingerprint"]
    next((tmp_path / "data").rglob("test*")).write_bytes(b"cut short")
    with pytest.raises(UvitError, match=f"fail their checksums. `uvit download {name}`"):
        open_data(name, tmp_path / "data")


def test_imagenet_segmentation(tmp_path):
    image, mask = np.asarray(picture(0, (5, 7))), np.tri(5, 7, dtype=np.uint8)
    with h5py.File(tmp_path / "gtsegs_ijcv.mat", "w") as file:
        file["refs/image"], file["refs/mask"] = image.transpose(2, 1, 0), mask.T
        for name, target in (("refs/cell", "refs/mask"), ("value/img", "refs/image"), ("value/gt", "refs/cell")):
            file.create_dataset(name, (1, 1), h5py.ref_dtype)[0, 0] = file[target].ref
    ((found, found_mask),) = Masks("imagenet_seg", tmp_path).pairs()
    assert np.array_equal(found.permute(1, 2, 0), image) and np.array_equal(found_mask, mask)


def test_voc_keeps_the_single_class_images(tmp_path):
    root, masks = tmp_path / "VOCdevkit/VOC2012", {"one": [0, 7, 255], "two": [0, 7, 8], "none": [0, 0, 255]}
    put(root / "ImageSets/Segmentation/val.txt", "\ufeff" + "\r\n".join(masks) + "\r\n\r\n")
    for name, values in masks.items():
        mask = Image.fromarray(np.array([values], np.uint8))
        mask.putpalette(np.random.default_rng(0).bytes(768))
        put(root / f"SegmentationClass/{name}.png", encoded(mask))
        put(root / f"JPEGImages/{name}.jpg", encoded(picture(0, (1, 3)), "JPEG"))
    ((_, found),) = Masks("voc", tmp_path).pairs()
    assert torch.equal(found, torch.tensor([[0, 1, 255]], dtype=torch.uint8))
    before = Masks("voc", tmp_path).facts["fingerprint"]
    put(root / "JPEGImages/one.jpg", encoded(picture(1, (1, 3)), "JPEG"))
    assert Masks("voc", tmp_path).facts["fingerprint"] != before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v_2.JPEG 0\n", "no label for 1 images"),
        ("v 1.JPEG 2\nv_2.JPEG 1\n", "not a class index from 0 to 1"),
        ("v 1.JPEG 1\nv_2.JPEG 0\nv_2.JPEG 1\n", "v_2.JPEG a second class"),
        ("v 1.JPEG 1\ngone.JPEG 0\n", "not in the folder: 'gone.JPEG'"),
        ("My labels,\nfile,label\nv 1.JPEG,1\nv_2.JPEG,0\n", "one header row, and no title"),
        ("v 1.JPEG,0,1\nv_2.JPEG,1,0\n", "unclear which column"),
        ("file,fold\nv 1.JPEG,0\nv_2.JPEG,1\n", "unclear which column"),
        ("file,a,b\nv 1.JPEG,0,1\nv_2.JPEG,1,0\n", "unclear which column"),
        ("file,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_a_wrong_label_file_names_the_cause(tmp_path, text, message):
    flat_imagenet(tmp_path / "imagenet1k")
    put(tmp_path / "imagenet1k/val.txt", text)
    with pytest.raises(UvitError, match=message):
        open_data("imagenet1k", tmp_path)


@pytest.mark.parametrize("values", [np.full((4, 6), 200, np.float32), np.full((4, 6), 200, np.int32)])
def test_an_image_with_no_known_white_is_refused(values):
    with pytest.raises(BadImage, match=r"scan\.tif cannot be read"):
        decode(encoded(Image.fromarray(values), "TIFF"), "scan.tif")


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("train/red/IMG 7.HEIC", "IMG 7.HEIC"),
        ("val/loose.png", "outside its class folders: loose.png"),
        ("train2/red/1.png", "train2 beside it"),
        ("val_part_2/red/1.png", "val_part_2 beside it"),
    ],
)
def test_no_image_is_left_out_in_silence(tmp_path, stray, message):
    put(class_folders(tmp_path / "mine") / stray, new_png())
    with pytest.raises(UvitError, match=message):
        open_data("mine", tmp_path)


@pytest.mark.parametrize("closed", ["val/red", "train/red/more", "val", ""])
def test_a_folder_that_cannot_be_listed_is_refused_by_name(tmp_path, monkeypatch, closed):
    put(class_folders(top := tmp_path / "mine") / "train/red/more/1.png", new_png())
    scandir = os.scandir

    def withholding(path):  # permissions do not hold for root
        if str(path) == str(top / closed):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", withholding)
    with pytest.raises(UvitError, match=f"{(top / closed).name} cannot be read: Permission denied"):
        open_data("mine", tmp_path)


def test_links_to_folders_are_followed_unless_they_are_circular(tmp_path):
    top = class_folders(tmp_path / "mine", train=24)
    (top / "train/red/more").symlink_to(put(tmp_path / "elsewhere/1.png", new_png()).parent)
    assert len(open_data("mine", tmp_path).train) == 25
    (tmp_path / "elsewhere/back").symlink_to(top / "train/red")
    with pytest.raises(UvitError, match="more/back is a link to a folder that holds it"):
        open_data("mine", tmp_path)


def labelled_by_files(top, **labels):
    for split, names in labels.items():
        put(top / f"{split}.csv", "".join(f"{index}.png,{name}\n" for index, name in enumerate(names)))
        for index in range(len(names)):
            put(top / split / f"{index}.png", new_png())


def test_a_whole_number_is_one_class_with_or_without_its_point(tmp_path):
    labelled_by_files(tmp_path / "mine", train=[f"{number}.0" for number in range(12)], val=["2"])
    data = open_data("mine", tmp_path)
    assert data.classes[data.test.labels[0]] == "2"


@pytest.mark.parametrize("slip", ["CAT", "cat.", "ｃａｔ"])
def test_a_label_that_looks_like_a_slip_is_named(tmp_path, slip):
    labelled_by_files(tmp_path / "mine", train=["cat", "a", "A", slip], val=["cat"])
    with pytest.warns(UserWarning, match="count as two classes") as told:
        assert len(open_data("mine", tmp_path).classes) == 4
    assert [repr(slip) in str(each.message) for each in told if each.category is UserWarning] == [True]


def test_tiny_imagenet(tmp_path):
    top = tmp_path / "tiny-imagenet-200"
    for path in ("train/n01/images/a.JPEG", "train/n02/images/b.JPEG", "val/images/val_0.JPEG", "test/images/t.JPEG"):
        put(top / path, new_png())
    put(top / "train/n01/n01_boxes.txt", "a.JPEG\t0\t0\t63\t63\n")
    put(top / "val/val_annotations.txt", "val_0.JPEG\tn02\t0\t32\t44\t62\n")
    data = open_data("tiny_imagenet", tmp_path)
    assert (listing(data, "train"), listing(data)) == ({"a.JPEG": 0, "b.JPEG": 1}, {"val_0.JPEG": 1})


def test_flat_folders_with_metadata_files(tmp_path):
    for split, rows in {"train": {"1.png": "dog", "2.png": "cat"}, "test": {"3.png": "dog"}}.items():
        put(tmp_path / f"mine/{split}/metadata.csv", "file_name,label\n" + "\n".join(map(",".join, rows.items())))
        for name in rows:
            put(tmp_path / "mine" / split / name, new_png())
    data = open_data("mine", tmp_path)
    assert (listing(data, "train"), listing(data)) == ({"1.png": 1, "2.png": 0}, {"3.png": 1})


def test_the_users_folder_comes_before_a_bundled_set_of_its_name(tmp_path):
    class_folders(tmp_path / "shapes")
    assert sorted(open_data("shapes", tmp_path).classes) == ["blue", "green", "red"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_its_characters_however_it_was_saved(tmp_path, encoding):
    text = "".join(f"{number} ist schön 👩‍🔬✅\n" for number in range(200))
    put(tmp_path / "mine/input.txt", text.replace("\n", "\r\n").encode(encoding))
    data = open_data("mine", tmp_path)
    assert "".join(data.classes[code] for code in (*data.train, *data.test)) == text
    assert len(data.train) == int(0.9 * len(text))


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}])
def test_decoding_only_a_crop_of_a_jpeg_gives_the_pixels_of_the_whole(options):
    content = encoded(TF.to_pil_image(load_photos(size=300)["temple"]), "JPEG", **options)
    whole, random = decode(content, "photo"), np.random.default_rng(0)
    for box in random.integers([0, 0, 64, 64], [150, 150, 150, 150], (20, 4)).tolist():
        exact, shrunk = (decode(content, "photo", Crop(lambda *_, box=box: box, side)) for side in (300, 32))
        assert torch.equal(exact, TF.crop(whole, *box))
        assert (TF.resize(shrunk, [8, 8]).float() - TF.resize(exact, [8, 8])).abs().mean() < 4


@pytest.mark.parametrize("names", [("猫", "狗", "鸟"), ("é", "ü", "ñ"), ("кот", "пёс", "ёж"), ("고양이", "개", "새")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_class_names_keep_their_characters(tmp_path, names, encoding):
    for split in ("train", "val"):
        rows = [f"img_{index:05d}.png,{names[index % 3]}" for index in range(30)]
        put(tmp_path / f"mine/{split}.csv", "\n".join(["file,label", *rows]).encode(encoding))
        for row in rows:
            put(tmp_path / "mine" / split / row.split(",")[0], new_png())
    assert sorted(open_data("mine", tmp_path).classes) == sorted(names)


PROSE = "".join(f"Зима {number}, and snow.\n" for number in range(300))


@pytest.mark.parametrize(
    "content",
    [PROSE.encode("utf-16-le"), PROSE.encode("utf-16-be"), PROSE.encode("cp1251"), PROSE.encode() + b"\xd0"],
    ids=["unmarked little-endian", "unmarked big-endian", "a code page", "cut inside a character"],
)
def test_text_in_an_unknown_encoding_is_refused(tmp_path, content):
    put(tmp_path / "mine/input.txt", content)
    cause = "holds NUL characters, as UTF-16 without" if b"\0" in content else "is not text in utf-8, nor in UTF-16"
    with pytest.raises(UvitError, match=rf"input\.txt {cause}"):
        open_data("mine", tmp_path)
