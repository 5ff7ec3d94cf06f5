import copy
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import uvit
from uvit.models.architectures import ARCHITECTURES, Transformer
from uvit.models.dropout import CheapDropout, set_dropout
from uvit.models.linear import use_onednn
from uvit.models.spec import ModelSpec, count_macs, count_parameters, match_parameters

SMALL = {"depth": 3, "num_heads": 2, "embed_dim": 16, "img_size": 16, "patch_size": 4, "num_classes": 5}
every_architecture = pytest.mark.parametrize("arch", ARCHITECTURES)


def scrambled(model):
    """Biases and norms away from their initial values, where they would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.double()


def equation_4(layer, x, heads, after=False):
    def gelu(values):
        return torch.tensor([z * (1 + math.erf(z / math.sqrt(2))) / 2 for z in values.tolist()], dtype=torch.float64)

    (tokens, dim), width = x.shape, x.shape[1] // heads
    projected = x @ layer.qkv.weight.T + layer.qkv.bias
    output = layer.proj.bias.repeat(tokens, 1)
    for head in range(heads):
        q, k, v = (projected[:, part * dim + head * width :][:, :width] for part in range(3))
        w_o = layer.proj.weight[:, head * width : (head + 1) * width].T
        for i in range(tokens):
            scores = [math.exp(float(q[i] @ k[j]) / math.sqrt(width)) for j in range(tokens)]
            mixed = sum(scores[j] / sum(scores) * (v[j] if after else gelu(v[j])) for j in range(tokens))
            output[i] += (gelu(mixed) if after else mixed) @ w_o
    return output


@pytest.mark.parametrize(("dim", "heads", "tokens", "after"), [(12, 3, 5, False), (8, 1, 1, False), (8, 2, 4, True)])
@torch.no_grad()
def test_attenfeed_is_equation_4(dim, heads, tokens, after):
    layer, x = scrambled(uvit.AttenFeed(dim, heads, act_after=after)), torch.randn(2, tokens, dim).double()
    expected = torch.stack([equation_4(layer, image, heads, after) for image in x])
    torch.testing.assert_close(layer(x), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("arch", "shape", "backbone", "whole", "gmacs"),
    [
        ("vit", (12, 6, 384), 21_665_664, 22_050_664, 4.60),
        ("uvit", (12, 8, 640), 20_327_040, 20_968_040, 4.57),
        ("vit", (12, 12, 768), 85_798_656, 86_567_656, 17.56),
        ("uvit", (12, 16, 1280), 79_975_680, 81_256_680, 16.88),
        ("vit", (24, 16, 1024), 303_301_632, 304_326_632, 61.55),
        ("uvit", (28, 20, 1600), 288_539_200, 290_140_200, 60.20),
    ],
)
def test_table1_counts(arch, shape, backbone, whole, gmacs):
    spec = ModelSpec(arch, *shape, img_size=224, patch_size=16)
    assert (count_parameters(spec, 0), count_parameters(spec, 1000)) == (backbone, whole)
    assert round(count_macs(spec, 1000) / 1e9, 2) == gmacs


@pytest.mark.parametrize("arch", ["uvit", "xvit"])
def test_timm_names(arch):
    for scale, count in {"small": 20_968_040, "base": 81_256_680, "large": 290_140_200}.items():
        with torch.device("meta"):
            model = timm.create_model(f"{arch}_{scale}_patch16_224", weight_init="skip")
        assert sum(p.numel() for p in model.parameters()) == count
        assert isinstance(model.blocks[0].attn.act, nn.GELU) == (arch == "uvit")
    with pytest.raises(ValueError, match="no ImageNet weights"):
        timm.create_model(f"{arch}_small_patch16_224", pretrained=True)


@pytest.mark.parametrize(("shape", "count"), [((6, 4, 128), 430_602), ((6, 4, 160), 666_250), ((12, 4, 128), 828_426)])
def test_toy_counts_and_initialisation(shape, count):
    model = uvit.create_model("uvit", *shape, pre_logits=True)
    assert sum(p.numel() for p in model.parameters()) == count
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            assert not parameter.any(), name
        elif "norm" not in name:
            assert parameter.std().item() == pytest.approx(0.02, rel=0.2), name


def test_uvit_with_the_identity_is_xvit_and_xvit_is_timm_attention():
    xvit, images = scrambled(uvit.create_model("xvit", **SMALL)).eval(), torch.randn(2, 3, 16, 16).double()
    identity, gelu = (
        uvit.create_model("uvit", **SMALL, act_layer=act).double().eval() for act in (nn.Identity, nn.GELU)
    )
    for model in (identity, gelu):
        model.load_state_dict(xvit.state_dict())
    assert torch.equal(identity(images), xvit(images))
    assert not torch.allclose(gelu(images), xvit(images), atol=1e-3)
    plain = VisionTransformer(**SMALL).double().eval()
    plain.load_state_dict(xvit.state_dict(), strict=False)
    for block in plain.blocks:
        nn.init.zeros_(block.mlp.fc2.weight)
    torch.testing.assert_close(plain(images), xvit(images))


def test_vit_is_timms():
    models = []
    for build in (lambda: uvit.create_model("vit", **SMALL), lambda: VisionTransformer(**SMALL)):
        torch.manual_seed(1)
        models.append(build().eval())
    images = torch.randn(2, 3, 16, 16)
    assert torch.equal(models[0](images), models[1](images))


@every_architecture
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_cls_shortcut_has_the_plain_outputs_and_gradients(arch, checkpointing):
    model, images = scrambled(uvit.create_model(arch, **SMALL)), torch.randn(3, 3, 16, 16).double()
    plain = model.forward_head(model.forward_features(images))
    model.set_grad_checkpointing(checkpointing)
    rows = []
    model.norm.register_forward_hook(lambda _, args, output: rows.append(output.shape[1]))
    fast = model(images)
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


@every_architecture
@pytest.mark.parametrize("pre_logits", [False, True])
def test_timm_contract(arch, pre_logits):
    settings = SMALL | {"pre_logits": pre_logits}
    model, images = uvit.create_model(arch, **settings, drop_path_rate=0.5).eval(), torch.randn(8, 3, 16, 16)
    tokens = model.forward_features(images)
    assert tokens.shape == (8, 17, 16)
    assert torch.equal(model.forward_head(tokens), model(images))
    assert torch.equal(model.forward_head(tokens, pre_logits=True), tokens[:, 0])
    final, maps = model.forward_intermediates(images, indices=2)
    assert torch.equal(final, tokens) and [each.shape for each in maps] == [(8, 16, 4, 4)] * 2
    assert len(uvit.create_model(arch, **settings, features_only=True)(images)) == 3

    model.train()
    assert not torch.equal(model(images), model(images)), "stochastic depth"
    set_dropout(model, 0.1)
    gradients = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model.set_grad_checkpointing(checkpointing)
        gradients.append(torch.autograd.grad(model(images).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])

    model.reset_classifier(7)
    assert model(images).shape == (8, 7)
    assert any(isinstance(module, nn.Tanh) for module in model.head.modules()) == pre_logits
    model.reset_classifier(0)
    assert model(images).shape == (8, 16)
    other = uvit.create_model(arch, **settings | {"img_size": (8, 24)}, in_chans=1, dynamic_img_size=True)
    assert other(torch.randn(2, 1, 8, 24)).shape == other(torch.randn(2, 1, 12, 12)).shape == (2, 5)


@every_architecture
def test_compiles_as_one_graph(arch):
    torch.compiler.reset()
    model, images = uvit.create_model(arch, **SMALL | {"depth": 2}), torch.randn(2, 3, 16, 16)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(images), model(images))


def test_importing_the_models_stays_light():
    code = "import sys, uvit; print(*{'pandas', 'matplotlib', 'IPython', 'nbformat'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_matching_solves_for_width_or_depth():
    def count(spec):
        return sum(parameter.numel() for parameter in spec.build(100).parameters())

    vit = ModelSpec("vit", 6, 4, 48, 32, 8)
    assert match_parameters(replace(vit, arch="uvit"), vit, 100).embed_dim == 80
    assert match_parameters(replace(vit, embed_dim=80), vit, 100, solve="depth").depth == 2
    for ratio in (0.5, 1, 2, 8):
        assert count(match_parameters(replace(vit, mlp_ratio=ratio), vit, 100)) == pytest.approx(count(vit), rel=0.05)
    with pytest.raises(ValueError, match="No depth"):
        match_parameters(replace(vit, embed_dim=400), vit, 100, solve="depth")


@pytest.mark.parametrize(
    ("arch", "change", "message"),
    [
        ("uvot", {}, "uvit, xvit, vit"),
        ("uvit", {"num_heads": 3}, "multiple of the 3 heads"),
        ("uvit", {"img_size": 18}, "multiple of the patch"),
        ("nowhere:Block", {}, "Could not import"),
    ],
)
def test_bad_shapes_are_named(arch, change, message):
    with pytest.raises(ValueError, match=message):
        uvit.create_model(arch, **SMALL | change)


@pytest.mark.parametrize("arch", ["uvit", "vit"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_onednn_gives_the_plain_outputs_and_gradients(arch, checkpointing):
    plain, images = uvit.create_model(arch, depth=3, num_heads=2, embed_dim=24), torch.randn(5, 3, 32, 32)
    fast = copy.deepcopy(plain)
    use_onednn(fast.blocks)
    fast.set_grad_checkpointing(checkpointing)
    outputs = [model(images) for model in (plain, fast)]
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
