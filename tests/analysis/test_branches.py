import copy

import pytest
import torch
from harness import execute, tiny_job

import uvit
from uvit.analysis.branches import branch_sizes, ffn_ablations
from uvit.runs.job import Job


def model_and_images(arch):
    model = uvit.create_model(arch, depth=2, num_heads=2, embed_dim=16, img_size=8, patch_size=4, num_classes=5).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model, torch.randn(200, 3, 8, 8)


@torch.no_grad()
def test_a_branch_is_measured_against_the_stream_that_leaves_its_layer():
    model, images = model_and_images("vit")
    x = model._pos_embed(model.patch_embed(images))
    for block, sizes in zip(model.blocks, branch_sizes(model, images), strict=True):
        attention = block.attn(block.norm1(x))
        ffn = block.mlp(block.norm2(x + attention))
        x = x + attention + ffn
        expected = {"attention": float(attention.norm() / x.norm()), "ffn": float(ffn.norm() / x.norm())}
        assert sizes == pytest.approx(expected, 1e-4)


@torch.no_grad()
def test_switching_the_ffns_off_is_zeroing_their_last_layer():
    model, images = model_and_images("vit")
    labels = model(images).argmax(1)
    zeroed = copy.deepcopy(model)
    for block in zeroed.blocks:
        block.mlp.fc2.weight.zero_()
        block.mlp.fc2.bias.zero_()
    scores = ffn_ablations(model, images[:1], list(zip(images.split(64), labels.split(64), strict=True)))
    assert scores["top1"] == 100
    assert scores["top1_without_ffns"] == pytest.approx(100 * (zeroed(images).argmax(1) == labels).float().mean())
    assert scores["top1_without_ffns"] < 100
    # The mean output over one image is that image's own.
    assert ffn_ablations(model, images[:1], [(images[:1], labels[:1])])["top1_with_mean_ffns"] == 100


def test_a_uvit_has_no_ffn_to_measure():
    model, images = model_and_images("uvit")
    assert all(list(sizes) == ["attention"] for sizes in branch_sizes(model, images))
    assert list(ffn_ablations(model, images, [(images, torch.zeros(200))])) == ["top1"]


def test_the_whole_model_scores_as_its_training_record_says():
    training = tiny_job(arch="vit", epochs=6)
    looked = execute(Job(kind="branches", parent=training, dataset=training.dataset))
    assert looked.metrics["top1"] == pytest.approx(execute(training).metrics["top1"]) and looked.metrics["top1"] > 20
