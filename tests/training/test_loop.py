import copy
import errno
import math
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import (
    PHOTOS,
    SMALL,
    asked,
    bundled,
    class_folders,
    execute,
    labels_as_stored,
    pixels,
    tiny_job,
    trainer_for,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.optim.muon import _COEFFICIENTS, Muon, zeropower_via_newtonschulz
from torchvision.transforms.v2 import functional as TF

import uvit
from uvit.data.mixing import mix
from uvit.runs.workspace import Workspace
from uvit.system.errors import OutOfTime, UvitError
from uvit.training import cpu, provenance
from uvit.training.checkpoints import Checkpoints, read_checkpoint
from uvit.training.optimizers import make_optimizer
from uvit.training.recipes import RECIPES
from uvit.training.step import Trainer


@pytest.mark.parametrize(
    ("recipe", "steps_per_epoch", "rates"),
    [
        (RECIPES["toy"], 390, {0: 5e-5, 1950: 2.75e-4, 3900: 5e-4, 40950: 2.55e-4, 78000: 1e-5}),
        (RECIPES["large"], 312, {0: 0, 5000: 1.5e-3, 10_000: 3e-3, 51_800: 1.5e-3, 93_600: 0}),
        (RECIPES["deit"], 1250, {0: 1e-6, 6250: 1e-3, 190_625: 5.05e-4, 375_000: 1e-5}),
        (RECIPES["toy"].with_epochs(2), 390, {0: 5e-5, 39: 5e-4, 286: 3.775e-4, 780: 1e-5}),
        (RECIPES["large"].with_epochs(30).with_batch_size(1024), 100, {1000: 7.5e-4, 2000: 3.75e-4}),
        (replace(RECIPES["toy"], epochs=100, schedule_epochs=200), 10, {100: 5e-4, 1050: 2.55e-4, 2000: 1e-5}),
    ],
)
def test_rates(recipe, steps_per_epoch, rates):
    assert {step: recipe.rate(step, steps_per_epoch) for step in rates} == pytest.approx(rates, abs=1e-12)


@pytest.mark.parametrize("recipe", ["toy", "large", "deit"])
@pytest.mark.parametrize("micro_batch", [2, 64])
@pytest.mark.usefixtures("each_device")
def test_steps_equal_a_textbook_loop_on_the_whole_batch(tmp_path, recipe, micro_batch):
    class_folders(tmp_path / "data/mine")
    job = tiny_job(**PHOTOS | {"recipe": recipe, "lr": 1e-2, "dropout": 0})
    job = replace(job, recipe=replace(job.recipe, drop_path=0))
    trainer = trainer_for(job, micro_batch=micro_batch, precision="fp32")
    trainer.machine.use_tf32(False)  # its rounding is coarser than the tolerances below
    model, settings = copy.deepcopy(trainer.model), job.recipe
    groups = [
        {"params": [p], "weight_decay": 0 if recipe == "deit" and (p.ndim in (1, 3)) else settings.weight_decay}
        for p in model.parameters()
    ]
    optimizer, losses = torch.optim.AdamW(groups), []
    for step, (images, labels) in enumerate(trainer.task.training(0, 0, 7, list(np.arange(21).reshape(3, 7)))):
        images, partners, own = mix(images, labels, settings.augmentation, 0, step)
        soft = own * F.one_hot(labels, 3) + (1 - own) * F.one_hot(partners, 3)
        soft = soft * (1 - settings.label_smoothing) + settings.label_smoothing / 3
        loss = -(soft * model.forward_head(model.forward_features(images)).log_softmax(1)).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or math.inf)
        losses.append(torch.stack([loss.detach(), norm]))
        for group in optimizer.param_groups:
            group["lr"] = settings.rate(step, 3)
        optimizer.step()
    torch.testing.assert_close(list(trainer.steps(0, 3)), losses, atol=1e-4, rtol=1e-4)
    for (name, ours), theirs in zip(trainer.model.named_parameters(), model.parameters(), strict=True):
        if "qkv.bias" not in name:  # the key bias has no gradient but rounding, which Adam magnifies
            torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0, msg=name)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.usefixtures("each_device")
def test_a_step_with_a_non_finite_gradient_is_skipped(optimizer):
    trainer = trainer_for(tiny_job(optimizer=optimizer))
    factor = torch.ones((), device=trainer.machine.device)  # a replayed step sees a tensor change, but no new hook
    trainer.model.blocks[0].attn.qkv.weight.register_hook(lambda gradient: gradient * factor)
    list(trainer.steps(0, 5))
    before = copy.deepcopy(trainer.state())
    factor.fill_(math.inf)
    assert not next(trainer.steps(5, 6))[1].isfinite()
    torch.testing.assert_close(trainer.state(), before, atol=0, rtol=0)


@pytest.mark.usefixtures("each_device")
def test_the_record_matches_the_saved_model():
    record, data = execute(tiny_job()), bundled("digits")
    model, labels = uvit.load_model(Workspace().results.weights(record)), labels_as_stored(data, data.test)
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    features = model.forward_features((pixels(data.test) / 255 - mean) / std)[:, 0]
    logits = model.head(features)
    assert record.metrics["top1"] == pytest.approx(100 * (logits.argmax(1) == labels).double().mean().item())
    assert record.metrics["rank_pre_head"] == uvit.normalized_rank(features)
    assert record.metrics["rank_post_head"] == uvit.normalized_rank(logits)
    assert record.metrics["rank_pre_head_centred"] == uvit.normalized_rank(features, center=True)
    assert [epoch["epoch"] for epoch in record.history] == [1, 2]


def interrupt_at(monkeypatch, step):
    original = Trainer.steps

    def steps(self, first, last):
        yield from original(self, first, min(last, step))
        if step < last:
            monkeypatch.setattr(Trainer, "steps", original)
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "steps", steps)


def interrupted(monkeypatch, job, step=5):
    interrupt_at(monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        execute(job, checkpoint_seconds=0)
    return sorted(Workspace().results.work_folder(job).iterdir())


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-1] + b"?", lambda data: b""])
@pytest.mark.usefixtures("each_device")
def test_a_damaged_checkpoint_falls_back_to_the_same_weights(tmp_path, monkeypatch, damage):
    class_folders(tmp_path / "data/mine")
    job = tiny_job(**PHOTOS | {"recipe": "deit", "dropout": 0.1})
    _, latest = interrupted(monkeypatch, job)
    latest.write_bytes(damage(latest.read_bytes()))
    with pytest.warns(UserWarning, match="step-000000005.* is damaged"):
        resumed = execute(job)
    whole = execute(job, tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "results"), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert [epoch["loss"] for epoch in resumed.history] == [epoch["loss"] for epoch in whole.history]


def test_nothing_restarts_silently_when_every_checkpoint_is_damaged(monkeypatch):
    files = interrupted(monkeypatch, tiny_job())
    for file in files:
        file.write_bytes(b"")
    with pytest.warns(UserWarning), pytest.raises(UvitError, match="Every checkpoint"):
        execute(tiny_job())


def test_changed_data_refuses_to_resume(tmp_path, monkeypatch):
    root = class_folders(tmp_path / "data/mine")
    files = interrupted(monkeypatch, tiny_job(**PHOTOS))
    (root / "train/red/2.png").rename(root / "train/blue/2.png")
    with pytest.raises(UvitError, match="data has changed"):
        execute(tiny_job(**PHOTOS))
    assert all(map(read_checkpoint, files))


def test_a_full_disk_loses_nothing(monkeypatch):
    files = interrupted(monkeypatch, tiny_job())

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(UvitError, match="No space left"):
        patch.setattr(os, "fsync", full)
        execute(tiny_job())
    assert sorted(files[0].parent.iterdir()) == files and all(map(read_checkpoint, files))
    assert execute(tiny_job()).status == "done"


@pytest.mark.usefixtures("each_device")
def test_divergence_is_recorded_and_keeps_the_last_good_checkpoint():
    record = execute(tiny_job(lr=1e30, epochs=5), checkpoint_seconds=0)
    assert record.status == "diverged" and record.failed and "top1" not in record.metrics
    assert record.details["steps"] < 40 and sum(epoch["skipped_steps"] for epoch in record.history) == 30
    tensors, _ = read_checkpoint(max(Workspace().results.run_folder(record.name).iterdir()))
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("together", [5, 1000])
def test_reading_steps_back_in_groups_changes_no_result(monkeypatch, tmp_path, together):
    """A GPU's are read so. Neither size divides an epoch."""

    def untimed(record):
        return [epoch | {"images_per_second": 0} for epoch in record.history], record.details

    singly = execute(tiny_job())
    monkeypatch.setenv("UVIT_RESULTS_DIR", str(tmp_path / "grouped"))
    monkeypatch.setattr("uvit.training.loop.CPU_LOG_STEPS", together)
    grouped = execute(tiny_job())
    assert grouped.run["finished"] != singly.run["finished"] and singly.details["steps"] // 2 % together
    assert untimed(grouped) == untimed(singly)


def test_bf16_learns_and_its_weights_are_scored_in_fp32(tmp_path):
    record = execute(tiny_job(epochs=3), precision="bf16")
    assert record.run["precision"] == "bf16" and record.history[-1]["loss"] < record.history[0]["loss"] - 0.1
    (path,) = tmp_path.glob("results/checkpoints/*/model.safetensors")
    model, data = uvit.load_model(path), bundled("digits")
    with torch.no_grad():
        logits = model(TF.normalize(pixels(data.test) / 255, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    assert float(F.cross_entropy(logits, labels_as_stored(data, data.test))) == pytest.approx(
        record.metrics["loss"], abs=2e-6
    )


def test_a_loss_scaler_changes_nothing_and_is_resumed():
    plain, scaled, resumed = (trainer_for(tiny_job()) for _ in range(3))
    for trainer in (scaled, resumed):
        trainer.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
    torch.testing.assert_close(list(scaled.steps(0, 4)), list(plain.steps(0, 4)))
    resumed.load_state(scaled.state())
    assert [each.scaler.get_scale() for each in (scaled, resumed)] == [16, 16]
    before = copy.deepcopy(scaled.model.state_dict())
    scaled.model.cls_token.register_hook(lambda gradient: gradient * math.inf)
    list(scaled.steps(4, 5))
    torch.testing.assert_close(scaled.model.state_dict(), before, atol=0, rtol=0)
    assert scaled.scaler.get_scale() == 8


@pytest.mark.parametrize("split", [None, True])
@pytest.mark.parametrize("kernels", [{}, {torch.baddbmm: cpu.numpy_baddbmm}], ids=["torch", "numpy"])
def test_muon_is_timms_on_the_blocks_matrices_and_adamw_on_the_rest(monkeypatch, split, kernels):
    monkeypatch.setattr(
        "timm.optim.muon.zeropower_via_newtonschulz", partial(zeropower_via_newtonschulz, dtype=torch.float32)
    )
    recipe = replace(RECIPES["demo"], optimizer="muon", split_qkv=split, weight_decay=0.5)
    named = dict((model := uvit.create_model("vit", **SMALL)).named_parameters())
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    matrices = [f"blocks.{block}.{layer}.weight" for block in range(3) for layer in layers]
    pieces = {name: 3 if split and "qkv.weight" in name else 1 for name in named}
    theirs = {name: [piece.detach().clone() for piece in named[name].chunk(pieces[name])] for name in named}
    groups = [{"params": theirs[name], "use_fallback": name not in matrices} for name in named]
    optimizers = make_optimizer(model, recipe, torch.tensor(0.01), kernels), Muon(groups, 0.01, weight_decay=0.5)
    for _ in range(4):
        for name, parameter in named.items():
            parameter.grad = torch.randn_like(parameter)
            for piece, gradient in zip(theirs[name], parameter.grad.chunk(pieces[name]), strict=True):
                piece.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(named, {name: torch.cat(theirs[name]) for name in named}, atol=1e-5, rtol=0)


def test_muons_first_update_is_the_quintic_of_the_singular_values_to_float32_precision():
    trainer = trainer_for(tiny_job(optimizer="muon", arch="vit"))
    weight = trainer.model.blocks[0].mlp.fc1.weight
    weight.data.zero_()
    weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    left, values, right = np.linalg.svd(weight.grad.double().numpy(), full_matrices=False)
    values /= np.linalg.norm(values)
    for a, b, c in _COEFFICIENTS["quintic"]:
        values = a * values + b * values**3 + c * values**5
    trainer.lr.fill_(1 / (0.2 * max(weight.shape) ** 0.5))  # undoes the scaling to AdamW's size
    trainer.optimizer.step()
    np.testing.assert_allclose(-weight.detach(), left * values @ right, atol=2e-5)


def test_a_time_limit_after_a_skipped_step_still_saves(monkeypatch):
    take = Trainer.step

    def skipping_the_first(self, step, batches):
        factor = 1 if step else math.inf
        with self.model.cls_token.register_hook(lambda gradient: gradient * factor):
            return take(self, step, batches)

    monkeypatch.setattr(Trainer, "step", skipping_the_first)
    with pytest.raises(OutOfTime, match="stopped at step 2 of"):
        execute(tiny_job(), max_minutes=0)
    (path,) = Workspace().results.work_folder(tiny_job()).iterdir()
    assert read_checkpoint(path)[1]["progress"]["step"] == 2


@pytest.mark.parametrize("flags", [{"optimizer": "muon", "qk_norm": True}, {"dataset": "sums", "dropout": 0.1}])
@pytest.mark.usefixtures("each_device")
def test_a_run_that_is_out_of_time_goes_on_to_the_same_bits_and_names_each_launch(tmp_path, monkeypatch, flags):
    job = tiny_job(**flags)
    for commit in ("first", "second"):
        monkeypatch.setitem(provenance.CODE, "commit", commit)
        with pytest.raises(OutOfTime):
            execute(job, max_minutes=0)
    monkeypatch.setitem(provenance.CODE, "commit", "third")
    launches = execute(job).run["launches"]
    assert [(each["commit"], each["first_step"]) for each in launches] == [("first", 0), ("second", 1), ("third", 2)]
    execute(job, tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "results"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.usefixtures("each_device")
def test_a_language_models_record_matches_its_saved_weights():
    record, text = execute(tiny_job(dataset="sums", epochs=4)), bundled("sums")
    model, windows = uvit.load_model(Workspace().results.weights(record)), text.test.long().unfold(0, 17, 16)
    with torch.no_grad():
        loss = F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])
    assert record.metrics["loss"] == pytest.approx(float(loss), abs=1e-5)
    shares = text.train.bincount() / len(text.train)
    assert loss < -(shares * shares.log()).sum(), "better than the characters' frequencies alone"
    assert set(record.details["sample"]) <= set("0123456789+=\n") and record.history[-1]["max_attention_logit"] > 0


def test_a_slow_checkpoint_is_written_less_often(tmp_path):
    checkpoints = Checkpoints(tmp_path, "", tmp_path)
    checkpoints.saved_at -= 121
    assert checkpoints.is_due()
    checkpoints.saving_took = 16
    assert not checkpoints.is_due()


def test_tensorboard(tmp_path, each_device):
    record = execute(tiny_job(), log_with="tensorboard", precision="fp16")
    assert record.run["precision"] == ("fp16" if each_device == "cuda" else "fp32")
    events = EventAccumulator(str(tmp_path / "results/checkpoints/logs" / record.id)).Reload()
    assert {"lr", "loss", "grad_norm", "loss_scale", "max_attention_logit"} < set(events.Tags()["scalars"])
    assert events.Scalars("top1")[-1].value == pytest.approx(record.metrics["top1"], abs=1)


@pytest.mark.real_data
def test_a_short_run_on_real_cifar10(real_data):
    record = execute(asked(budget="laptop", scale="small", depth=2, dataset="cifar10", epochs=1), data=real_data)
    assert (record.data["train_images"], record.metrics["evaluated"]) == (50_000, 10_000)
    assert record.metrics["top1"] > 25 and not record.data["official"]
