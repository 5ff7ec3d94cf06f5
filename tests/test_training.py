import copy
import errno
import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import PHOTOS, SAMPLES, class_folders, put, runner, tiny_job, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.transforms.v2 import functional as TF

import uvit
from uvit.data.catalogue import open_data
from uvit.data.mixing import mix
from uvit.errors import UvitError
from uvit.jobs.train import prepare
from uvit.models.linear import OneDnnLinear
from uvit.paper.options import PretrainOptions
from uvit.training.checkpoints import Checkpoints, read_checkpoint
from uvit.training.recipes import RECIPES
from uvit.training.step import Stepper


@pytest.mark.parametrize(
    ("recipe", "steps_per_epoch", "rates"),
    [
        (RECIPES["toy"], 390, {0: 5e-5, 1950: 2.75e-4, 3900: 5e-4, 21450: 2.55e-4, 39000: 1e-5}),
        (RECIPES["large"], 312, {0: 0, 5000: 1.5e-3, 10_000: 3e-3, 51_800: 1.5e-3, 93_600: 0}),
        (RECIPES["deit"], 1250, {0: 1e-6, 6250: 1e-3, 190_625: 5.05e-4, 375_000: 1e-5}),
        (RECIPES["toy"].with_epochs(2), 390, {0: 5e-5, 78: 5e-4, 429: 2.55e-4, 780: 1e-5}),
        (RECIPES["large"].with_epochs(30).with_batch_size(1024), 100, {1000: 7.5e-4, 2000: 3.75e-4}),
        (replace(RECIPES["toy"], schedule_epochs=200), 10, {100: 5e-4, 1050: 2.55e-4, 2000: 1e-5}),
    ],
)
def test_rates(recipe, steps_per_epoch, rates):
    assert {step: recipe.rate(step, steps_per_epoch) for step in rates} == pytest.approx(rates, abs=1e-12)


@pytest.mark.parametrize("recipe", ["toy", "large", "deit"])
@pytest.mark.parametrize("micro_batch", [2, 64])
def test_steps_equal_a_textbook_loop_on_the_whole_batch(tmp_path, recipe, micro_batch):
    class_folders(tmp_path / "mine")
    job = tiny_job(**PHOTOS | {"recipe": recipe, "lr": 1e-2, "dropout": 0})
    job = replace(job, recipe=replace(job.recipe, drop_path=0))
    stepper = prepare(job, open_data("mine", tmp_path), runner(micro_batch=micro_batch).machine)
    model, settings = copy.deepcopy(stepper.model), job.recipe
    groups = [
        {"params": [p], "weight_decay": 0 if recipe == "deit" and (p.ndim in (1, 3)) else settings.weight_decay}
        for p in model.parameters()
    ]
    optimizer, losses = torch.optim.AdamW(groups), []
    for step, (images, labels) in enumerate(stepper.feed.training(0, 0, 7, list(np.arange(21).reshape(3, 7)))):
        images, partners, own = mix(images, labels, settings.augmentation, 0, step)
        soft = own * F.one_hot(labels, 3) + (1 - own) * F.one_hot(partners, 3)
        soft = soft * (1 - settings.label_smoothing) + settings.label_smoothing / 3
        loss = -(soft * model.forward_head(model.forward_features(images)).log_softmax(1)).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        losses.append(
            (loss.detach(), torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or math.inf))
        )
        for group in optimizer.param_groups:
            group["lr"] = settings.rate(step, 3)
        optimizer.step()
    torch.testing.assert_close(list(stepper.steps(0, 3)), losses, atol=1e-4, rtol=1e-4)
    for (name, ours), theirs in zip(stepper.model.named_parameters(), model.parameters(), strict=True):
        if "qkv.bias" not in name:  # the key bias has no gradient but rounding, which Adam magnifies
            torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0, msg=name)


def test_a_loss_scaler_changes_nothing_and_its_state_is_saved():
    job, data = tiny_job(), open_data("digits", None)
    plain, scaled, resumed = (prepare(job, data, runner().machine) for _ in range(3))
    scaled.scaler, resumed.scaler = torch.amp.GradScaler("cpu", growth_interval=2), torch.amp.GradScaler("cpu")
    torch.testing.assert_close(list(scaled.steps(0, 4)), list(plain.steps(0, 4)))
    resumed.load_state(scaled.state())
    assert resumed.scaler.get_scale() == 65536 * 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs training on the CPU")
@pytest.mark.parametrize(
    ("cpu", "capability", "switched"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel(R) Xeon(R)", "AVX512", False)],
)
def test_onednn_is_chosen_only_where_it_pays(monkeypatch, cpu, capability, switched):
    machine = runner().machine
    monkeypatch.setattr(machine, "hardware", lambda: cpu)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    model = prepare(tiny_job(), open_data("digits", None), machine).model
    assert isinstance(model.blocks[0].attn.qkv, OneDnnLinear) == switched


def test_a_step_with_a_non_finite_gradient_is_skipped():
    stepper = prepare(tiny_job(), open_data("digits", None), runner().machine)
    list(stepper.steps(0, 2))
    before = copy.deepcopy(stepper.state())
    stepper.model.cls_token.register_hook(lambda gradient: gradient * math.inf)
    assert not next(stepper.steps(2, 3))[1].isfinite()
    torch.testing.assert_close(stepper.state(), before, atol=0, rtol=0)


def test_the_record_matches_the_saved_model():
    run, job, test = runner(), tiny_job(), open_data("digits", None).test
    record = run.run(job)
    model = uvit.load_model(run.results.weights(record))
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    features = model.forward_features((test.pixels / 255 - mean) / std)[:, 0]
    logits = model.head(features)
    assert record.metrics["top1"] == pytest.approx(100 * (logits.argmax(1) == test.labels).double().mean().item())
    assert record.metrics["rank_pre_head"] == uvit.normalized_rank(features)
    assert record.metrics["rank_post_head"] == uvit.normalized_rank(logits)
    assert record.metrics["rank_pre_head_centred"] == uvit.normalized_rank(features, center=True)
    assert [epoch["epoch"] for epoch in record.history] == [1, 2]


def interrupt_at(monkeypatch, step):
    original = Stepper._update

    def update(self, current):
        if current == step:
            monkeypatch.setattr(Stepper, "_update", original)
            raise KeyboardInterrupt
        return original(self, current)

    monkeypatch.setattr(Stepper, "_update", update)


def interrupted(monkeypatch, job, step=5):
    interrupt_at(monkeypatch, step)
    run = runner(checkpoint_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        run.run(job)
    return run, sorted(run.results.work_folder(job).iterdir())


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-1] + b"?", lambda data: b""])
def test_a_damaged_checkpoint_falls_back_to_the_same_weights(tmp_path, monkeypatch, damage):
    class_folders(tmp_path / "data/mine")
    job = tiny_job(**PHOTOS | {"recipe": "deit", "dropout": 0.1})
    run, (_, latest) = interrupted(monkeypatch, job)
    assert run.results.state(job) == "partial"
    latest.write_bytes(damage(latest.read_bytes()))
    with pytest.warns(UserWarning, match="step-000000005.* is damaged"):
        resumed = run.run(job)
    whole = runner(tmp_path / "whole").run(job)
    torch.testing.assert_close(weights(run.results.root), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert [epoch["loss"] for epoch in resumed.history] == [epoch["loss"] for epoch in whole.history]


def test_nothing_restarts_silently_when_every_checkpoint_is_damaged(monkeypatch):
    run, files = interrupted(monkeypatch, tiny_job())
    for file in files:
        file.write_bytes(b"")
    with pytest.warns(UserWarning), pytest.raises(UvitError, match="Every checkpoint"):
        run.run(tiny_job())


def test_changed_data_refuses_to_resume(tmp_path, monkeypatch):
    root = class_folders(tmp_path / "data/mine")
    run, files = interrupted(monkeypatch, tiny_job(**PHOTOS))
    (root / "train/red/2.png").rename(root / "train/blue/2.png")
    with pytest.raises(UvitError, match="data has changed"):
        run.run(tiny_job(**PHOTOS))
    assert all(map(read_checkpoint, files))


def test_a_full_disk_loses_nothing(monkeypatch):
    run, files = interrupted(monkeypatch, tiny_job())

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(UvitError, match="No space left"):
        patch.setattr(os, "fsync", full)
        run.run(tiny_job())
    assert sorted(files[0].parent.iterdir()) == files and all(map(read_checkpoint, files))
    assert run.run(tiny_job()).status == "done"


def test_divergence_is_recorded_and_keeps_the_last_good_checkpoint():
    run, job = runner(checkpoint_seconds=0), tiny_job(lr=1e30, epochs=5)
    record = run.run(job)
    assert record.status == run.results.state(job) == "diverged" and "top1" not in record.metrics
    assert record.details["steps"] < 40 and sum(epoch["skipped_steps"] for epoch in record.history) == 30
    tensors, _ = Checkpoints(run.results.run_folder(record.name), record.data["fingerprint"]).load()
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"recipe": "toy"}])
def test_corrupt_images(tmp_path, options):
    root = class_folders(tmp_path / "data/mine", train=41)
    run = runner(workers=options.get("workers"))
    job = tiny_job(**PHOTOS | {"recipe": options.get("recipe", "large"), "batch_size": 6})
    put(root / "train/red/broken.jpg", b"\xff\xd8 not a picture")
    with pytest.warns(UserWarning, match="train/red/broken.jpg"):
        assert run.run(job).details["corrupt_images"] == ["train/red/broken.jpg"]
    for index in range(10):
        put(root / f"train/{['red', 'blue'][index % 2]}/empty{index}.png", b"")
    with pytest.warns(UserWarning), pytest.raises(UvitError, match="More than 10 training images"):
        run.run(job)
    put(root / "val/red/cut.png", (root / "val/red/2.png").read_bytes()[:200])
    with pytest.raises(UvitError, match=r"val/red/cut\.png cannot be read"):
        run.run(job)


def test_tensorboard_and_the_fp16_notice(tmp_path, capsys):
    record = runner(log_with="tensorboard", precision="fp16").run(tiny_job())
    assert "fp16 has no effect" in capsys.readouterr().out and record.run["precision"] == "fp32"
    events = EventAccumulator(str(tmp_path / "results/checkpoints/logs" / record.id)).Reload()
    assert {"lr", "loss", "grad_norm", "loss_scale", "skipped_steps", "images_per_second"} < set(
        events.Tags()["scalars"]
    )
    assert events.Scalars("top1")[-1].value == pytest.approx(record.metrics["top1"])


def test_bf16_learns_and_its_weights_are_scored_in_fp32(tmp_path):
    record = runner(precision="bf16").run(tiny_job(epochs=3))
    assert record.run["precision"] == "bf16" and record.history[-1]["loss"] < record.history[0]["loss"] - 0.1
    (path,) = tmp_path.glob("results/checkpoints/*/model.safetensors")
    model, test = uvit.load_model(path), open_data("digits", None).test
    pixels = torch.stack([test.image(index) for index in range(len(test))]) / 255
    with torch.no_grad():
        logits = model(TF.normalize(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    assert float(F.cross_entropy(logits, test.labels)) == pytest.approx(record.metrics["loss"], abs=2e-6)


def test_a_checkpoint_of_format_1_resumes():
    stepper, folder = prepare(tiny_job(), open_data("digits", None), runner().machine), SAMPLES / "checkpoint-v1"
    tensors, progress = Checkpoints(folder, stepper.feed.data.fingerprint).load()
    stepper.load_state(tensors)
    assert progress["step"] == 30 and len(progress["history"]) == 1
    assert next(stepper.steps(30, 31))[0] < progress["history"][0]["loss"]


@pytest.mark.cuda
@pytest.mark.parametrize("runtime", [{"precision": "fp16"}, {"precision": "bf16"}, {"compile": True}])
def test_the_gpu_path_learns(runtime):
    assert runner(**runtime).run(PretrainOptions().job()).metrics["top1"] > 85


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gpu_step_does_not_synchronise(precision):
    job = tiny_job(dataset="shapes", recipe="toy")
    steps = prepare(job, open_data("shapes", None), runner(precision=precision).machine).steps(0, 4)
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [loss for loss, _ in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.real_data
def test_a_short_run_on_real_cifar10(real_data):
    job = PretrainOptions(budget="laptop", scale="small", dataset="cifar10", epochs=1).job()
    record = runner(data=real_data).run(job)
    assert (record.data["train_images"], record.metrics["evaluated"], record.data["official"]) == (
        50_000,
        10_000,
        False,
    )
    assert record.metrics["top1"] > 25
