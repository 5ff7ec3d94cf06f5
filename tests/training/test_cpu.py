import copy

import pytest
import torch
from harness import SMALL, scrambled
from torch import nn

import uvit
from uvit.models.architectures import ARCHITECTURES, Transformer
from uvit.models.dropout import set_dropout
from uvit.training.cpu import CheapDropout, ClsOnly, OneDnnLinear, speed_up, use_onednn


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_cls_shortcut_has_the_plain_outputs_and_gradients(arch, checkpointing):
    model, images = scrambled(uvit.create_model(arch, **SMALL)), torch.randn(3, 3, 16, 16).double()
    plain = model.forward_head(model.forward_features(images))
    model.set_grad_checkpointing(checkpointing)
    rows = []
    model.norm.register_forward_hook(lambda _, args, output: rows.append(output.shape[1]))
    fast = ClsOnly(model)(images)
    assert rows == [1]
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in (fast, plain))
    )


def test_cheap_dropout_is_dropout():
    layer, x = CheapDropout(0.1), torch.ones(1000, 1001, requires_grad=True)
    torch.manual_seed(3)
    y = layer(x)
    dropped = (y == 0).double()
    assert dropped.mean() == pytest.approx(0.1, abs=0.0012)
    assert y.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    for lag in (1, 2, 3, 4):
        assert (dropped[:, lag:] * dropped[:, :-lag]).mean() == pytest.approx(0.01, abs=0.0005)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(layer(x), y)
    torch.manual_seed(3)
    assert torch.equal(layer(x), y)
    assert torch.equal(layer.eval()(x), x)


def test_dropout_spares_attention_weights_and_hidden_units():
    model = uvit.create_model("vit", **SMALL | {"depth": 1}, pre_logits=True)
    set_dropout(model, 0.1)
    active = [name for name, module in model.named_modules() if isinstance(module, nn.Dropout) and module.p]
    assert active == ["pos_drop", "blocks.0.attn.proj_drop", "blocks.0.mlp.drop2"]


@pytest.mark.parametrize("arch", ["uvit", "vit"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_onednn_gives_the_plain_outputs_and_gradients(arch, checkpointing):
    plain, images = uvit.create_model(arch, depth=3, num_heads=2, embed_dim=24), torch.randn(5, 3, 32, 32)
    fast = copy.deepcopy(plain)
    use_onednn(fast.blocks)
    fast.set_grad_checkpointing(checkpointing)
    outputs = [model(images) for model in (plain, ClsOnly(fast))]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (plain, fast)))


@pytest.mark.parametrize("arch", ["uvit", "xvit", "vit"])
def test_bf16_on_a_cpu_follows_fp32(arch):
    """Weights large enough for attention to be far from uniform, so that a wrong scale or axis would show."""
    torch.manual_seed(0)
    model = Transformer(arch, img_size=16, patch_size=4, embed_dim=32, depth=3, num_heads=2, num_classes=5).train()
    for block in model.blocks:
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.2)
        torch.nn.init.normal_(block.attn.proj.weight, std=0.1)
    images, outcomes = torch.randn(8, 3, 16, 16), []
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            logits = model(images).float()
        gradients = torch.autograd.grad(logits.square().sum(), [block.attn.qkv.weight for block in model.blocks])
        outcomes.append([logits.detach(), *gradients])
    for exact, rounded in zip(*outcomes, strict=True):
        assert 0 < (rounded - exact).norm() / exact.norm() < 0.05


def test_compiled_dropout_draws_a_new_mask_for_each_use_and_keeps_it_for_the_gradient():
    dropout = CheapDropout(0.25)
    twice = torch.compile(lambda x: torch.stack([dropout(x), dropout(x)]), backend="aot_eager", fullgraph=True)
    ones = torch.ones(40_001, requires_grad=True)
    torch.manual_seed(0)
    first, second = twice(ones), twice(ones)
    kept = torch.cat([first, second]).detach() > 0
    assert kept.float().mean(1).tolist() == pytest.approx([0.75] * 4, abs=0.01)
    assert (torch.corrcoef(kept.float()) - torch.eye(4)).abs().max() < 0.02
    torch.testing.assert_close(torch.autograd.grad(first.sum(), ones)[0], first.detach().sum(0))
    torch.manual_seed(0)
    assert torch.equal(twice(ones), first)


@pytest.mark.parametrize(
    ("cpu", "capability", "switched"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel(R) Xeon(R)", "AVX512", False)],
)
def test_onednn_is_chosen_only_where_it_pays(monkeypatch, cpu, capability, switched):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    speed_up(model := uvit.create_model("uvit", **SMALL), cpu)
    assert isinstance(model.blocks[0].attn.qkv, OneDnnLinear) == switched


def test_a_block_that_we_do_not_know_runs_whole():
    model = uvit.create_model("timm.models.vision_transformer:ResPostBlock", **SMALL)
    assert speed_up(model, "") is model
