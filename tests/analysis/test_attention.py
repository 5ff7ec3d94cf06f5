import pytest
import timm
import torch
import torch.nn.functional as F
from harness import SMALL, scrambled
from torch import nn

import uvit
from uvit.analysis.attention import largest_logit
from uvit.system.errors import UvitError


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"reg_tokens": 2, "qk_norm": True}),
        ("vit_small_patch16_rope_224", {"embed_dim": 48}),
    ],
)
@pytest.mark.parametrize("layer", [0, -1])
def test_cls_attention_is_what_timm_computes_unfused(name, options, layer):
    model = scrambled(timm.create_model(name, depth=2, img_size=(32, 48), **options))
    images, seen, attn = torch.randn(2, 3, 32, 48).double(), [], model.blocks[layer].attn
    fused = uvit.cls_attention(model, images, layer)
    assert model.training
    attn.fused_attn = False
    attn.attn_drop.register_forward_hook(lambda _, args, output: seen.append(output))
    model.eval()(images)
    expected = seen[0][:, :, 0, -6:].mean(1).view(2, 2, 3)
    torch.testing.assert_close([fused, uvit.cls_attention(model, images, layer)], [expected, expected])


def made_of(mix):
    class Block(nn.Module):
        def __init__(self, dim, **unused):
            super().__init__()
            self.anything = nn.Linear(dim, 3 * dim)

        def forward(self, x):
            self.seen = self.anything(x)[:, None].chunk(3, -1)
            return x + mix(*self.seen)[:, 0]

    return scrambled(uvit.create_model("vit", **SMALL, block_fn=Block))


def test_a_block_that_normalises_its_queries_and_keys():
    def unit(x):
        return F.normalize(x, dim=-1)

    model = made_of(lambda q, k, v: F.scaled_dot_product_attention(unit(q), unit(k), v, scale=7))
    images = torch.randn(2, 3, 16, 16).double()
    found, (q, k, _) = uvit.cls_attention(model, images), model.blocks[-1].seen
    expected = (7 * F.cosine_similarity(q[:, 0, :1], k[:, 0], dim=-1)).softmax(-1)
    torch.testing.assert_close(found.flatten(1), expected[:, 1:])
    logits = [7 * (unit(block.seen[0]) @ unit(block.seen[1]).mT).max().item() for block in model.blocks]
    assert largest_logit(model, images) == pytest.approx(max(logits))


@pytest.mark.parametrize(
    "mix",
    [
        lambda q, k, v: (q @ k.mT).relu() @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v) - F.scaled_dot_product_attention(k, q, v),
    ],
    ids=["no softmax", "altered", "over the queries", "two attentions"],
)
def test_a_map_that_would_be_wrong_is_refused(mix):
    with pytest.raises(UvitError, match="one softmax attention"):
        uvit.cls_attention(made_of(mix), torch.randn(2, 3, 16, 16))


def test_a_layer_past_the_last_is_refused():
    with pytest.raises(UvitError, match="has 3 blocks"):
        uvit.cls_attention(uvit.create_model("uvit", **SMALL), torch.randn(1, 3, 16, 16), layer=3)
