import hashlib
import json
import shutil
import tarfile
from dataclasses import asdict, replace
from functools import cache

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from harness import (
    PHOTOS,
    ROOT,
    SAMPLES,
    asked,
    bundled,
    class_folders,
    encoded,
    execute,
    labels_as_stored,
    picture,
    pixels,
    put,
    tiny_job,
    weights,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torchvision.transforms.v2 import functional as TF

import uvit
from uvit.cli.flags import SegmentOptions, TransferOptions
from uvit.data.catalogue import open_data
from uvit.data.images import centre_square
from uvit.experiments.paper import PUBLIC_VIT
from uvit.runs.job import Job
from uvit.runs.records import read_record
from uvit.runs.workspace import Workspace
from uvit.system.errors import MissingData, UvitError


def test_a_record_serves_only_the_data_that_it_was_made_on(tmp_path):
    root, job = class_folders(tmp_path / "data/mine", kind="bmp"), tiny_job(**PHOTOS)
    first = execute(job)
    assert execute(job) == first and str(tmp_path) not in json.dumps(asdict(first))
    repeat = execute(job, rerun=True)
    assert repeat.name == f"{first.name}.2" and repeat.metrics == first.metrics
    shutil.rmtree(tmp_path / "results/checkpoints")
    assert execute(job) == first and execute(job, need_weights=True).name == f"{first.name}.3"
    put(root / "val/red/2.bmp", encoded(picture(9), "BMP"))
    assert execute(job).data["fingerprint"] != first.data["fingerprint"]
    shutil.rmtree(root)
    with pytest.raises(MissingData):
        execute(job)


def test_another_container_trains_the_same_weights_under_its_own_class_names(tmp_path):
    class_folders(tmp_path / "a/cifar10", classes=("a", "b", "c"))
    class_folders(tmp_path / "b/cifar10", classes=("z", "y", "x"), kind="bmp")
    job = tiny_job(dataset="cifar10", batch_size=8)
    records = [execute(job, tmp_path / f"results-{copy}", tmp_path / copy) for copy in "ab"]
    assert records[0].name == records[1].name and records[0].metrics == records[1].metrics
    first, second = (weights(tmp_path / f"results-{copy}")["head.fc2.weight"] for copy in "ab")
    assert torch.equal(first, second.flip(0))


@pytest.mark.parametrize("options", [{"dataset": "shapes"}, {"scale": "small", "arch": "vit", **PHOTOS}])
def test_a_runs_folder_loads_through_timm(tmp_path, options):
    class_folders(tmp_path / "data/mine")
    job = tiny_job(**options)
    path, images = Workspace().results.weights(execute(job)), torch.randn(2, 3, job.model.img_size, job.model.img_size)
    theirs = timm.create_model(f"local-dir:{path.parent}", pretrained=True).eval()
    assert torch.equal(theirs(images), uvit.load_model(path)(images))
    assert theirs.pretrained_cfg["label_names"] in (["disc", "cross", "ring", "bar"], ["blue", "green", "red"])


def test_a_trained_model_names_a_photographs_class(tmp_path):
    root = class_folders(tmp_path / "data/mine")
    model = uvit.load_model(Workspace().results.weights(execute(tiny_job(dataset="mine", budget="demo", epochs=30))))
    for path in root.glob("val/*/*"):
        label, probability, overlay = uvit.classify(model, path)
        assert label == path.parent.name and probability > 1 / 3 and overlay.size == (224, 224)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    results = tmp_path_factory.mktemp("backbone")
    execute(tiny_job(dataset="shapes", scale="base", dim=48), results, results, threads=1)
    return str(next(results.glob("checkpoints/*/model.safetensors")))


def test_a_probe_scores_like_logistic_regression(backbone):
    record = execute(asked(TransferOptions, dataset="digits", weights=backbone, epochs=150, rates=(1e-5, 0.3)))
    model, data = uvit.load_model(backbone), bundled("digits")
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    with torch.no_grad():
        enlarged = (F.interpolate(pixels(s) / 255, 32, mode="bilinear") for s in (data.train, data.test))
        train, test = (model.forward_features((images - mean) / std)[:, 0] for images in enlarged)
    with threadpool_limits(1):
        fitted = make_pipeline(StandardScaler(), LogisticRegression(C=10, solver="newton-cholesky"))
        oracle = fitted.fit(train, data.train.labels).score(test, data.test.labels)
    assert record.metrics["top1"] == pytest.approx(100 * oracle, abs=5)
    assert (record.metrics["lr"], record.metrics["lr_at_edge"]) == (0.3, True)


@pytest.mark.parametrize("method", ["probe", "finetune"])
def test_the_sweep_never_sees_the_test_set(tmp_path, backbone, method):
    root = class_folders(tmp_path / "data/mine", train=60, test=6)
    options = {"budget": "demo", "dataset": "mine", "epochs": 2, "batch_size": 8, "img_size": 48}
    job = asked(TransferOptions, method=method, weights=backbone, **options)
    first = execute(job)
    for old, new in (("red", "swap"), ("blue", "red"), ("swap", "blue")):
        (root / "val" / old).rename(root / "val" / new)
    second = execute(job)
    assert first.details["search"] == second.details["search"] and first.metrics["top1"] > second.metrics["top1"]


@pytest.mark.parametrize("method", ["probe", "finetune"])
@pytest.mark.parametrize("kind", ["ours", "toy", "timm's"])
def test_a_transfer_keeps_the_model_that_it_scored(tmp_path, backbone, method, kind):
    if kind == "toy":
        backbone = str(Workspace().results.weights(execute(tiny_job(dataset="shapes", epochs=1))))
    elif kind == "timm's":
        shape = {"depth": 1, "embed_dim": 24, "img_size": 32}
        backbone = str(tmp_path / "theirs")
        model = timm.create_model("deit_tiny_distilled_patch16_224", **shape)
        timm.models._hub.save_for_hf(model, backbone, model_args=shape, safe_serialization=True)
    root = class_folders(tmp_path / "data/mine", train=60, test=6)
    options = {"budget": "demo", "dataset": "mine", "epochs": 2, "batch_size": 8, "img_size": 48, "rates": (3e-3,)}
    record = execute(asked(TransferOptions, method=method, weights=backbone, **options))
    model = uvit.load_model(Workspace().results.checked_weights(record))
    config, files = model.pretrained_cfg, sorted(root.glob("val/*/*"))
    images = [centre_square(TF.pil_to_tensor(Image.open(file)), 48, config["crop_pct"]) for file in files]
    logits = model(TF.normalize(torch.stack(images) / 255, config["mean"], config["std"]))
    labels = torch.tensor([config["label_names"].index(file.parent.name) for file in files])
    assert F.cross_entropy(logits, labels).item() == pytest.approx(record.metrics["loss"], abs=1e-3)


@pytest.mark.parametrize("kind", ["toy", "large", "probe"])
def test_every_kind_of_job_has_one_rule_for_corrupt_images(tmp_path, backbone, kind):
    root, flags = class_folders(tmp_path / "data/cifar10", train=60), {"dataset": "cifar10", "epochs": 1}
    job = (
        asked(TransferOptions, **flags, weights=backbone)
        if kind == "probe"
        else tiny_job(**PHOTOS | flags | {"recipe": kind})
    )
    put(root / "train/red/broken.jpg", b"\xff\xd8 not a picture")
    with pytest.warns(UserWarning, match="train/red/broken.jpg"):
        record = execute(job)
    assert (record.details["corrupt_images"], record.data["train_images"]) == (["train/red/broken.jpg"], 60)
    for index in range(10):
        put(root / f"train/blue/empty{index}.png", b"")
    with pytest.raises(UvitError, match="More than 10 training images"):
        execute(job)
    put(root / "val/red/cut.png", (root / "val/red/2.png").read_bytes()[:200])
    with pytest.raises(UvitError, match=r"val/red/cut\.png cannot be read"):
        execute(job)


def test_a_backbone_loads_strictly(tmp_path, backbone):
    tensors = load_file(backbone)
    del tensors["norm.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(backbone.replace("model.safetensors", "config.json"), tmp_path)
    with pytest.raises(UvitError, match=r"norm\.bias"):
        uvit.load_model(tmp_path)


def test_another_runs_weights_are_noticed():
    ours, theirs = (Workspace().results.weights(execute(tiny_job(seed=seed, epochs=1))) for seed in (0, 1))
    shutil.copy(theirs, ours)
    with pytest.raises(UvitError, match=r"model\.safetensors is not the file that"):
        execute(Job(kind="histograms", parent=tiny_job(epochs=1)))


@cache
def evaluation_set(dataset, data_dir):
    data = open_data(dataset, data_dir)
    return data, pixels(data.test)


@pytest.mark.real_data
@pytest.mark.parametrize("path", sorted(ROOT.glob("results/weights/*.safetensors")), ids=lambda path: path.stem)
def test_committed_weights_score_as_their_records_say(real_data, path):
    """With torchvision's preprocessing and a plain forward pass, not the code that wrote the record."""
    record, model = read_record(ROOT / f"results/records/{path.stem}.json"), uvit.load_model(path)
    assert Workspace(results_dir=ROOT / "results").results.checked_weights(record) == path
    if (dataset := record.job["dataset"]) == "tiny_imagenet" and not (real_data / dataset).is_dir():
        pytest.skip("needs the whole Tiny-ImageNet")
    data, images = evaluation_set(dataset, real_data)
    config = model.pretrained_cfg
    images, labels = TF.resize(images, model.patch_embed.img_size), labels_as_stored(data, data.test)
    with torch.no_grad():
        batches = (TF.normalize(part / 255, config["mean"], config["std"]) for part in images.split(50))
        features = torch.cat([model.forward_features(batch)[:, 0] for batch in batches])
        logits = model.head(features)
    top1, loss = 100 * (logits.argmax(1) == labels).double().mean().item(), F.cross_entropy(logits, labels).item()
    if record.is_on(data.facts):
        assert top1 == pytest.approx(record.metrics["top1"], abs=150 / len(images))  # a near tie may flip
        assert loss == pytest.approx(record.metrics["loss"], abs=1e-3)
        assert uvit.normalized_rank(features) == pytest.approx(record.metrics["rank_pre_head"])
    else:  # trained on lossless images, and scored here on their JPEG copy
        assert record.data["layout"] != data.facts["layout"] and top1 == pytest.approx(record.metrics["top1"], abs=1)


@pytest.mark.hub
@pytest.mark.real_data
def test_the_public_vit_on_voc(tmp_path, real_data):
    with tarfile.open(real_data / "voc2012_val_sample.tar") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    found = execute(asked(SegmentOptions, dataset="voc", weights=PUBLIC_VIT)).metrics
    assert found == pytest.approx({"pixel_acc": 0.6458, "miou": 0.4106, "map": 0.7947, "evaluated": 27}, abs=0.003)
    found = execute(asked(SegmentOptions, dataset="voc", baseline="background")).metrics
    assert (found["pixel_acc"], found["miou"]) == pytest.approx((0.7282, 0.3641), abs=0.001)


def test_masks_are_resized_as_pillow_does(tmp_path):
    mask = Image.fromarray((np.random.default_rng(0).random((37, 301)) < 0.3).astype(np.uint8))
    root = tmp_path / "data/VOCdevkit/VOC2012"
    put(root / "ImageSets/Segmentation/val.txt", "a")
    put(root / "SegmentationClass/a.png", encoded(mask))
    put(root / "JPEGImages/a.jpg", encoded(picture(0, (37, 301)), "JPEG"))
    found = execute(asked(SegmentOptions, dataset="voc", baseline="background")).metrics["pixel_acc"]
    assert found == pytest.approx(1 - np.mean(mask.resize((224, 224), Image.NEAREST)), abs=1e-6)


def test_a_laptop_transfer_goes_past_a_best_rate_on_the_edge_of_its_grid(backbone):
    flags = {"budget": "laptop", "dataset": "digits", "weights": backbone}
    record = execute(replace(asked(TransferOptions, **flags, epochs=3), rates=(1.0, 2.0)))
    scores = {each["lr"]: each["top1"] for each in record.details["search"]}
    inner = list(scores.values())[1:-1]
    assert inner and max(inner) == max(scores.values()) == scores[record.metrics["lr"]]


def test_a_laptop_transfer_keeps_a_released_backbone_and_a_grid_that_are_named():
    (released,) = SAMPLES.glob("results-v1/weights/*")
    flags = {"budget": "laptop", "dataset": "digits", "weights": str(released), "epochs": 3}
    record = execute(asked(TransferOptions, **flags, rates=(1e-5, 1e-1)))
    assert record.parent["weights_sha256"] == hashlib.sha256(released.read_bytes()).hexdigest()
    assert [each["lr"] for each in record.details["search"]] == [1e-5, 1e-1]
    assert record.metrics["lr"] == 1e-1 and record.metrics["lr_at_edge"]
