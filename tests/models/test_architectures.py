import math
import subprocess
import sys
from dataclasses import replace

import pytest
import timm
import torch
from harness import SMALL, scrambled
from packaging.version import Version
from timm.models import create_feature_extractor
from timm.models.vision_transformer import VisionTransformer
from timm.utils import AttentionExtract
from torch import nn

import uvit
from uvit.models.architectures import ARCHITECTURES
from uvit.models.attenfeed import AttenFeedAfter
from uvit.models.dropout import set_dropout
from uvit.models.matching import match_size
from uvit.models.spec import ModelSpec, count_macs, count_parameters

every_architecture = pytest.mark.parametrize("arch", ARCHITECTURES)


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
@pytest.mark.parametrize("fused", [False, True])
def test_attenfeed_is_equation_4(dim, heads, tokens, after, fused):
    layer, x = (
        scrambled((AttenFeedAfter if after else uvit.AttenFeed)(dim, heads)),
        torch.randn(2, tokens, dim).double(),
    )
    layer.fused_attn = fused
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
    assert (model.get_classifier().in_features, model.get_classifier().out_features) == (16, 7)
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
    code = "import sys, uvit; print(*{'pandas', 'matplotlib', 'IPython', 'nbformat', 'datasets'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_matching_solves_for_width():
    def count(spec):
        return sum(parameter.numel() for parameter in spec.build(100).parameters())

    vit = ModelSpec("vit", 6, 4, 48, 32, 8)
    assert match_size(replace(vit, arch="uvit"), vit, 100).embed_dim == 80
    for ratio in (0.5, 1, 2, 8):
        found = match_size(replace(vit, mlp_ratio=ratio), vit, 100)
        every_width = [replace(found, embed_dim=width) for width in range(4, 100, 4)]
        assert found.num_heads == 4 and found == min(every_width, key=lambda spec: abs(count(spec) - count(vit)))
    assert match_size(ModelSpec("vit", 6, 1, 9, 1, 1), ModelSpec("vit", 1, 1, 1, 1, 1), 100).embed_dim == 1


@pytest.mark.parametrize(
    ("arch", "change", "message"),
    [
        ("uvot", {}, "uvit, xvit, vit"),
        ("uvit", {"num_heads": 3}, "multiple of the 3 heads"),
        ("uvit", {"img_size": 18}, "multiple of the patch"),
        ("nowhere:Block", {}, "Could not import"),
        (".a:B", {}, "module:Class"),
        ("uvit", {"embed_dim": 100_000}, "width must be from 1 to 8,192"),
        ("uvit", {"depth": 100_000}, "depth must be from 1 to 256"),
        ("uvit", {"img_size": 100_000}, "img_size must be from"),
        ("vit", {"mlp_ratio": math.nan}, "mlp_ratio must be from"),
        ("vit", {"mlp_ratio": 0}, "mlp_ratio must be from"),
    ],
)
def test_bad_shapes_are_named(arch, change, message):
    with pytest.raises(ValueError, match=message):
        uvit.create_model(arch, **SMALL | change)


@every_architecture
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_hooks_fx_and_torchscript(arch):
    model, images, seen = uvit.create_model(arch, **SMALL, pre_logits=True), torch.randn(2, 3, 16, 16), []
    with model.blocks[-1].register_forward_hook(lambda _, args, output: seen.append(output)):
        logits = model.train()(images)
    assert [each.shape for each in seen] == [(2, 17, 16)]
    torch.testing.assert_close(torch.jit.script(model)(images), logits)
    if Version(timm.__version__) >= Version("1.0.32"):  # 1.0.27 cannot trace its own ViT
        torch.testing.assert_close(create_feature_extractor(model, {"blocks.2": "last"})(images)["last"], seen[0])


@every_architecture
@pytest.mark.parametrize("method", ["fx", "hook"])
def test_timms_attention_extract_sees_our_maps(monkeypatch, arch, method):
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 0)
    model, images = scrambled(uvit.create_model(arch, **SMALL)), torch.randn(2, 3, 16, 16).double()
    maps = list(AttentionExtract(model, method=method)(images).values())
    assert len(maps) == 3
    for layer, weights in enumerate(maps):
        torch.testing.assert_close(uvit.cls_attention(model, images, layer).flatten(1), weights[:, :, 0, 1:].mean(1))


@every_architecture
def test_no_position_of_a_language_model_sees_a_later_one(arch):
    model = scrambled(ModelSpec(arch, 2, 2, 16, qk_norm=True, context=12).build(9)).eval()
    text = torch.randint(9, (3, 12))
    for position in range(12):
        changed = text.clone()
        changed[:, position] = (text[:, position] + 1) % 9
        moved = (model(changed) - model(text)).abs().amax((0, 2)) > 1e-12
        assert moved.tolist() == [later >= position for later in range(12)]
