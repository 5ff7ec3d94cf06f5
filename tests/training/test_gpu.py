import numpy as np
import pytest
import torch
from harness import SMALL, asked, execute, tiny_job, trainer_for
from torch.torch_version import TorchVersion

from uvit.data.feed import Feed
from uvit.models.architectures import ARCHITECTURES, Transformer
from uvit.models.attenfeed import UnifiedBlock
from uvit.runs.scheduler import run_all
from uvit.runs.workspace import Workspace
from uvit.training.gpu import can_replay, has_tiles
from uvit.training.machine import Runtime

SHAPES = {"dataset": "shapes", "recipe": "toy"}


def test_a_users_block_is_replayed_only_if_it_says_that_it_may_be():
    class Mine(UnifiedBlock):
        pass

    assert all(can_replay(Transformer(arch, **SMALL)) for arch in ARCHITECTURES)
    assert not can_replay(Transformer("my:Mine", block_fn=Mine, **SMALL))
    Mine.cuda_graph_safe = True
    assert can_replay(Transformer("my:Mine", block_fn=Mine, **SMALL))


@pytest.mark.parametrize(("version", "tiled"), [("2.6.0+cu124", False), ("2.7.0", False), ("2.11.0+cu130", True)])
def test_tiled_attention_waits_for_a_torch_that_takes_it(monkeypatch, version, tiled):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert has_tiles() == tiled


@pytest.mark.cuda
@pytest.mark.parametrize("runtime", [{"precision": "fp16"}, {"precision": "bf16"}, {"compile": True}])
def test_the_gpu_path_learns(runtime):
    assert execute(asked(), **runtime).metrics["top1"] > 85


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gpu_step_does_not_synchronise(precision):
    trainer = trainer_for(tiny_job(**SHAPES), precision=precision)
    list(trainer.steps(0, 6))
    steps = trainer.steps(6, 12)  # a new epoch, so that its augmentation is watched too
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [loss for loss, _ in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def outcomes(trainer):
    """Each step's loss and gradient norm, with an evaluation between two epochs."""
    first = list(trainer.steps(0, 6))
    trainer.evaluate()
    return torch.stack(first + list(trainer.steps(trainer.steps_per_epoch, trainer.steps_per_epoch + 6)))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        (SHAPES, "fp32"),
        (SHAPES, "fp16"),
        (SHAPES | {"arch": "vit", "optimizer": "muon"}, "fp32"),
        ({"dataset": "sums"}, "fp32"),
    ],
)
def test_replayed_steps_equal_plain_ones_dropout_included(flags, precision):
    job = tiny_job(**flags, lr=1e-2, dropout=0.3)
    replayed, plain = (trainer_for(job, precision=precision) for _ in range(2))
    plain.replays = False
    torch.testing.assert_close(outcomes(replayed), outcomes(plain), rtol=1e-3, atol=0, equal_nan=True)
    assert replayed.replay and not plain.replay


def gradients(trainer, step):
    """Of one fixed batch, under the dropout of the seed `step`."""
    batch = next(trainer.task.training(0, 0, trainer.batch_size, trainer.parts))
    trainer.fast.train().zero_grad()
    trainer.machine.seed(step)
    trainer.task.loss(trainer.fast, batch, trainer.seed, 0).backward()
    # The softmax ignores a shift of all keys, so that gradient is only rounding.
    return [each.grad.clone() for name, each in trainer.model.named_parameters() if "k_norm.bias" not in name]


def features_evaluated(trainer, exact=False):
    seen = []
    with trainer.model.norm.register_forward_hook(lambda module, inputs, tokens: seen.append(tokens[:, 0].clone())):
        trainer.evaluate(exact)
    return torch.cat(seen)


def largest_error(ours, theirs):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("flags", "micro_batch"),
    [
        ({"dim": 128}, None),
        ({"dim": 160}, None),
        ({"dim": 96, "arch": "vit", "patch_size": 8}, None),
        ({"dim": 24, "arch": "vit", "patch_size": 8}, None),
        ({"dim": 76, "arch": "vit"}, None),
        ({"dim": 160, "qk_norm": True, "patch_size": 8}, None),
        ({"dim": 128, "img_size": 96}, None),
        ({"dim": 160, "img_size": 96}, 64),
    ],
)
def test_a_compiled_model_has_the_plain_gradients_and_scores(flags, micro_batch):
    job = tiny_job(**SHAPES, **flags, heads=4, dropout=0)
    compiled, plain = (trainer_for(job, compile=each, micro_batch=micro_batch) for each in (True, False))
    for block in (*compiled.model.blocks, *plain.model.blocks):
        block.attn.qkv.weight.data *= 5  # far from uniform attention, which would hide mistakes
    assert largest_error(gradients(compiled, 0), gradients(plain, 0)) < 0.02
    assert largest_error(*([features_evaluated(each)] for each in (compiled, plain))) < 0.01
    assert torch.equal(features_evaluated(compiled, exact=True), features_evaluated(plain, exact=True))


@pytest.mark.cuda
def test_a_compiled_steps_dropout_follows_the_step():
    job = tiny_job(**SHAPES, dim=128, heads=4, lr=1e-2, dropout=0.3)
    replayed, plain = (trainer_for(job, compile=True) for _ in range(2))
    first, second, again = (gradients(plain, step) for step in (0, 1, 0))
    assert largest_error(again, first) < 1e-3 < 0.05 < largest_error(second, first)
    plain.model.zero_grad()
    plain.replays = False
    torch.testing.assert_close(outcomes(replayed), outcomes(plain), rtol=1e-3, atol=0)


@pytest.mark.cuda
def test_jobs_that_share_a_gpu_train_as_they_do_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    jobs = [tiny_job(**SHAPES, epochs=8, seed=seed, optimizer=each) for seed in (0, 1) for each in ("adamw", "muon")]
    together = Workspace(results_dir=tmp_path / "together")
    assert run_all(lambda: jobs, together, Runtime(), jobs_per_gpu=4)
    for job in jobs:
        losses = [[epoch["loss"] for epoch in record.history] for record in (together.find(job), execute(job))]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.cuda
def test_a_gpu_augments_as_a_cpu_does():
    feed = trainer_for(tiny_job(**SHAPES)).task.feed
    on_cpu = Feed(feed.data, feed.settings, feed.size, None, torch.device("cpu"))
    ours, theirs = (next(each.training(0, 0, 512, [np.arange(512)])) for each in (feed, on_cpu))
    assert torch.equal(ours[1].cpu(), theirs[1])
    # Rounding may move a pixel by one level, which a second operation can magnify.
    assert ((ours[0].cpu() - theirs[0]).abs() > 0.05).float().mean() < 1e-3
