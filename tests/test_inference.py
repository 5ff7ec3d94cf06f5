import csv
import glob
import io
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from harness import ROOT, class_folders, encoded, examples, parquet, picture, put
from PIL import Image
from sklearn.metrics import log_loss, top_k_accuracy_score
from torchvision import transforms

import uvit
from uvit import segment, transfer
from uvit.cli import commands, launch
from uvit.models.spec import ModelSpec
from uvit.models.weights import SHORT_NAMES, Committed, save_model
from uvit.system.errors import UvitError

PAGE = "docs/models.md"
SCRIPTS = {"uvit/transfer.py": transfer, "uvit/segment.py": segment}


@pytest.fixture
def shell(monkeypatch, capsys, tmp_path):
    """Runs a line of the manual, and gives its stdout, its stderr and what it exits with."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        words = shlex.split(line.removeprefix("accelerate launch ").partition(" > ")[0])
        words = [each for word in words for each in (glob.glob(word) if "*" in word else [word])]
        monkeypatch.setattr(sys, "argv", words)
        status = 0
        try:
            commands.main() if words[0] == "uvit" else launch.run_script(SCRIPTS[words[0]].main)
        except SystemExit as stop:
            status = stop.code
        return *capsys.readouterr(), status

    return run


def plain_probabilities(model, images):
    """By torchvision's own transforms, for images that already have the model's size."""
    config = model.pretrained_cfg
    prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])])
    with torch.no_grad():
        return model(torch.stack(list(map(prepare, images)))).softmax(1).numpy()


def patches_of_colour(count):
    return [picture(seed, (2, 2), seed).resize((32, 32)) for seed in range(count)]


def rows_of(output):
    return list(csv.DictReader(io.StringIO(output, newline="")))


def test_the_table_of_weights_is_true_to_the_files_and_their_records():
    rows = [line.split(" | ") for line in (ROOT / PAGE).read_text().splitlines() if line.startswith("| `")]
    assert [row[0].strip("|` ") for row in rows] == list(SHORT_NAMES)
    files = sorted(path.stem for path in ROOT.glob("results/weights/*"))
    assert sorted(each.record for each in SHORT_NAMES.values()) == files
    for (name, (stem, block)), row in zip(SHORT_NAMES.items(), rows, strict=True):
        record = json.loads((ROOT / f"results/records/{stem}.json").read_text())
        parameters = sum(each.numel() for each in uvit.load_model(name).parameters())
        assert row[5:] == [
            str(record["job"]["recipe"]["epochs"]),
            f"{parameters:,}",
            f"{record['metrics']['top1']:.2f} |",
        ]
        assert (block or name.startswith(record["job"]["model"]["arch"])) and name.endswith(record["job"]["dataset"])
    with pytest.raises(UvitError, match="nor one of ours: xvit-cifar10"):
        uvit.load_model("uvit-cifar")


def test_a_short_name_brings_its_block_and_a_file_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("uvit.system.paths.home", lambda: tmp_path)
    spec = ModelSpec("notebooks.blocks.swiglu:Block", 1, 2, 8, img_size=8, patch_size=4)
    model, images = spec.build(2).eval(), torch.randn(3, 3, 8, 8)
    save_model(model, spec, ["a", "b"], {"mean": [0.5] * 3, "std": [0.5] * 3}, tmp_path / "run")
    file = put(tmp_path / "results/weights/stem.safetensors", (tmp_path / "run/model.safetensors").read_bytes())
    monkeypatch.setitem(SHORT_NAMES, "swiglu", Committed("stem", "notebooks.blocks.swiglu:Block"))
    torch.testing.assert_close(uvit.load_model("swiglu")(images), model(images))
    with pytest.raises(UvitError, match="If you trust that code"):
        uvit.load_model(file)


def test_evaluate_matches_classes_by_name_and_writes_no_record(tmp_path, shell):
    model, images = uvit.load_model("uvit-cifar10"), patches_of_colour(70)
    names, labels = ["ship", "bird", "frog", "airplane"], np.arange(70) % 4
    parquet(tmp_path / "data/mine/train.parquet", [b"never read"] * 4, [0, 1, 2, 3], names)
    parquet(tmp_path / "data/mine/test.parquet", list(map(encoded, images)), labels, names)
    truth = [model.pretrained_cfg["label_names"].index(names[label]) for label in labels]
    scores = plain_probabilities(model, images)
    expected = [100 * top_k_accuracy_score(truth, scores, k=k, labels=range(10)) for k in (1, 5)]
    output, _, status = shell("uvit evaluate uvit-cifar10 --dataset mine")
    found = list(map(float, re.findall(r"\d+\.\d+", output)))
    assert found == pytest.approx([*expected, log_loss(truth, scores, labels=range(10))], abs=0.006)
    assert output.startswith("70 images") and 0 < found[0] < found[1] and not status
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("mine", "3 of the data's 3 classes are not the model's, such as 'blue'"),
        ("sums", "is text"),
        ("x", "not found"),
    ],
)
def test_evaluate_refuses_other_data(tmp_path, shell, dataset, message):
    class_folders(tmp_path / "data/mine")
    assert message in shell(f"uvit evaluate uvit-cifar10 --dataset {dataset}")[2]


@pytest.mark.filterwarnings("ignore:.*no validation split")
def test_an_undivided_set_is_scored_on_its_held_out_tenth_unless_all_is_asked_for(tmp_path, shell):
    class_folders(tmp_path / "pets", train=40, test=0, classes=("cat", "dog"))
    with pytest.warns(UserWarning, match="--whole scores all of it"):
        assert shell("uvit evaluate uvit-cifar10 --dataset ./pets")[0].startswith("4 images")
    assert shell("uvit evaluate uvit-cifar10 --dataset pets/train --whole")[0].startswith("40 images")


def test_evaluation_images_are_scored_without_their_training_images(tmp_path, shell):
    names, images = ["dog", "cat"], list(map(encoded, patches_of_colour(20)))
    parquet(tmp_path / "shards/data/test-00000-of-00001.parquet", images, [0, 1] * 10, names)
    for index, image in enumerate(images):
        put(tmp_path / f"pets/val/{names[index % 2]}/{index}.png", image)
    (output,) = {
        shell(f"uvit evaluate uvit-cifar10 --dataset {path}")[0] for path in ("./pets", "pets/val", "./shards")
    }
    assert output.startswith("20 images")


def test_predict_labels_files_and_folders_and_a_bad_file_costs_no_other_row(tmp_path, shell):
    model, images = uvit.load_model("uvit-cifar10"), patches_of_colour(70)
    paths = ["alone.dat", *(f"album/{index // 40}/é, {index:02d}.PNG" for index in range(69))]
    for path, image in zip(paths, images, strict=True):
        put(tmp_path / path, encoded(image))
    for path in ("0/é, 07 cut.png", "phone.HEIC", "notes.txt", "._hidden.png"):
        put(tmp_path / "album" / path, encoded(images[0])[:20])
    output, errors, status = shell("uvit predict uvit-cifar10 alone.dat album gone.png")
    rows, scores = rows_of(output), plain_probabilities(model, images)
    assert [row["path"] for row in rows] == paths
    assert [row["label"] for row in rows] == [model.pretrained_cfg["label_names"][best] for best in scores.argmax(1)]
    assert [float(row["probability"]) for row in rows] == pytest.approx(scores.max(1), abs=1e-4)
    assert all(name in errors for name in ("07 cut.png", "phone.HEIC", "gone.png")) and "3 of the files" in status


def test_names_stay_text_in_a_spreadsheet(tmp_path, shell):
    spec = ModelSpec("uvit", 1, 1, 8, img_size=8, patch_size=4)
    save_model(spec.build(2), spec, ["=1+1", "@A1"], {"mean": [0.5] * 3, "std": [0.5] * 3}, tmp_path / "model")
    names = ["=SUM(A1).png", '+"a",\nb.png']
    for name in names:
        put(tmp_path / name, encoded(picture(0)))
    rows = rows_of(shell(shlex.join(["uvit", "predict", "model", *names]))[0])
    assert [row["path"] for row in rows] == [f"./{name}" for name in names]
    assert {row["label"] for row in rows} <= {"'=1+1", "'@A1"}


def test_classify_takes_paths_pil_images_and_lists(tmp_path):
    model, images = uvit.load_model("uvit-cifar10"), patches_of_colour(3)
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    path = put(tmp_path / "turned.png", encoded(images[0].rotate(180), exif=exif))
    predictions = uvit.classify(model, [path, images[1].convert("RGBA"), images[2], Image.open(path)])
    names = np.array(model.pretrained_cfg["label_names"])
    for prediction, scores in zip(predictions, plain_probabilities(model, [*images, images[0]]), strict=True):
        best = scores.argsort()[::-1][:5]
        assert list(prediction.top5) == names[best].tolist() and prediction.label == names[best[0]]
        assert list(prediction.top5.values()) == pytest.approx(scores[best], abs=1e-5)
    label, probability, overlay = uvit.classify(model, images[2])
    assert (label, probability) == (predictions[2].label, pytest.approx(predictions[2].probability, abs=1e-5))
    assert np.abs(np.array(overlay, int) - predictions[2].overlay).max() <= 1 and uvit.classify(model, []) == []


def test_the_manuals_fine_tuning_gives_a_model_that_labels_new_images(tmp_path, shell):
    class_folders(tmp_path / "pets", train=60, test=9)
    for channel, name in enumerate(("red", "green", "blue")):
        put(tmp_path / f"unsorted/{name}.jpg", encoded(picture(channel, channel=channel), "JPEG"))
    tune, evaluate, predict = examples(PAGE, "bash")[1].splitlines()
    assert not shell(f"{tune} --rates 0.003 --batch-size 30")[2]
    (record,) = (json.loads(path.read_text())["metrics"] for path in tmp_path.glob("pets-results/*/*.json"))
    top1, _, loss = map(float, re.findall(r"\d+\.\d+", shell(evaluate)[0]))
    assert (top1, loss) == pytest.approx((record["top1"], record["loss"]), abs=1e-3)
    assert {row["label"]: Path(row["path"]).stem for row in rows_of(shell(predict)[0])} == {
        name: name for name in ("red", "green", "blue")
    }


def test_the_manuals_mask_folder_is_scored(tmp_path, shell):
    put(tmp_path / "path/to/my_masks/images/1.jpg", encoded(picture(0), "JPEG"))
    put(tmp_path / "path/to/my_masks/masks/1.png", encoded(Image.fromarray(np.tri(20, 24) > 0)))
    output, _, status = shell(examples("docs/datasets.md", "bash")[0].strip())
    assert "miou" in output and not status


def test_the_manuals_exports_give_the_models_logits_at_another_batch_size(tmp_path, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "photo.jpg", encoded(picture(0), "JPEG"))
    names = {}
    for block in examples(PAGE, "py"):
        exec(block, names)
    images = torch.randn(5, 3, 32, 32)
    with torch.no_grad():
        expected = names["model"](images)
        for model in (names["again"], uvit.load_model("for-the-hub"), torch.export.load("uvit.pt2").module()):
            torch.testing.assert_close(model(images), expected)
            torch.testing.assert_close(model(images[:1]), expected[:1], atol=1e-4, rtol=0)
    assert names["again"].pretrained_cfg["label_names"] == names["model"].pretrained_cfg["label_names"]
    (logits,) = runtime.InferenceSession("uvit.onnx", providers=["CPUExecutionProvider"]).run(
        None, {"images": images.numpy()}
    )
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.skipif(not hasattr(timm.models, "get_model_args"), reason="this timm needs model_args")
@pytest.mark.parametrize("name", ["xvit-cifar10", "vit-base-tiny_imagenet"])
def test_timm_saves_a_loaded_model_without_being_told_its_shape(tmp_path, name):
    model = uvit.load_model(name)
    timm.models.save_for_hf(model, tmp_path)
    images = torch.randn(2, *model.pretrained_cfg["input_size"])
    torch.testing.assert_close(
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), model(images)
    )
