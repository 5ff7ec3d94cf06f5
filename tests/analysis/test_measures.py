import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import norm

import uvit
from uvit.analysis.histograms import block_summary, density_line, histogram, weight_matrices
from uvit.analysis.layers import layer_statistics, nonlinearity, token_similarity
from uvit.system.errors import UvitError


def with_spectrum(values, rows):
    left, right = (torch.linalg.qr(torch.randn(n, len(values), dtype=torch.float64))[0] for n in (rows, len(values)))
    return left * torch.tensor(values, dtype=torch.float64) @ right.T


@pytest.mark.parametrize(
    ("values", "rank"),
    [([1.0] * 20, 19), ([1.0] * 10, 10), ([5, 0, 0, 0], 1), ([3, 1, 0.5, 0.1], 2), ([10, 2, 1, 1], 2), ([0, 0], 0)],
)
def test_rank_of_a_known_spectrum(values, rank):
    matrix = with_spectrum(values, 50)
    assert uvit.normalized_rank(matrix) == uvit.normalized_rank(matrix.T) == rank / len(values)


def test_rank_centres_only_when_asked():
    shifted = with_spectrum([1.0] * 10, 200) + 100
    assert (uvit.normalized_rank(shifted), uvit.normalized_rank(shifted, center=True)) == (0.1, 1.0)
    with pytest.raises(UvitError, match="NaN"):
        uvit.normalized_rank(shifted * math.nan)


def scores_by_the_book(maps, masks):
    """Pillow resizes, and average precision is summed threshold by threshold."""
    counts, precisions = np.zeros((2, 2)), []
    for small, mask in zip(maps.numpy(), masks.numpy(), strict=True):
        s = np.asarray(Image.fromarray(small).resize(mask.shape[::-1], Image.BILINEAR))
        s = (s - s.min()) / (s.max() - s.min())
        seen = mask != 255
        np.add.at(counts, (mask[seen], (s > s.mean())[seen].astype(int)), 1)
        score, truth = np.concatenate([1 - s[seen], s[seen]]), np.concatenate([mask[seen] == 0, mask[seen] == 1])
        terms = [truth[score >= level].mean() * truth[score == level].sum() for level in np.unique(score)]
        precisions.append(sum(terms) / truth.sum())
    ious = [counts[c, c] / (counts[c].sum() + counts[:, c].sum() - counts[c, c]) for c in (0, 1)]
    return {"pixel_acc": counts.trace() / counts.sum(), "miou": np.mean(ious), "map": np.mean(precisions)}


@pytest.mark.parametrize("seed", range(3))
def test_segmentation_scores(seed):
    torch.manual_seed(seed)
    maps, masks = torch.rand(4, 3, 5), torch.tensor([0, 0, 1, 255])[torch.randint(4, (4, 12, 20))]
    assert uvit.segmentation_scores(maps, masks) == pytest.approx(scores_by_the_book(maps, masks), abs=1e-3)


def test_a_flat_map_is_all_background_and_a_bad_mask_is_refused():
    masks = torch.tensor([[[0, 0], [0, 1]]])
    scores = uvit.segmentation_scores(torch.full((1, 3, 3), 0.3), masks)
    assert (scores["pixel_acc"], scores["miou"]) == (0.75, 0.375)
    with pytest.raises(UvitError, match="only 0, 1 and 255"):
        uvit.segmentation_scores(torch.rand(1, 2, 2), masks * 7)


def test_w_v_is_the_value_third_and_the_density_is_a_density():
    block = uvit.create_model("vit", depth=1, embed_dim=256).blocks[0]
    with torch.no_grad():
        block.attn.qkv.weight[512:].normal_(1, 0.5)
    matrices = weight_matrices(block)
    summary = histogram(matrices["W_V"])
    assert list(matrices) == ["W_V", "W_O", "W_in", "W_out"]
    assert (summary["mean"], summary["std"], summary["size"]) == pytest.approx((1, 0.5, 256**2), abs=0.01)
    points, density = density_line(summary)
    assert density == pytest.approx(norm.pdf(points, 1, 0.5), abs=0.04)


def test_weak_units_are_those_with_a_small_weight_on_either_side():
    block = uvit.create_model("vit", depth=1, embed_dim=64).blocks[0]
    with torch.no_grad():
        block.mlp.fc1.weight[:32] *= 0.01
        block.mlp.fc2.weight[:, -32:] = 0
    assert block_summary(block)["W_in"]["weak_units"] == 0.25


def test_layer_measures():
    z = torch.special.ndtri(torch.linspace(1e-5, 1 - 1e-5, 100_000))[:, None]
    assert nonlinearity(z, 3 * z + 1) < 1e-9
    assert nonlinearity(z, z.relu()).item() == pytest.approx(1 - 0.25 / (0.5 - 0.5 / math.pi), abs=1e-3)
    tokens = torch.randn(2, 5, 8)
    pairs = [F.cosine_similarity(tokens[:, i], tokens[:, j]) for i in range(5) for j in range(i)]
    torch.testing.assert_close(token_similarity(tokens), torch.stack(pairs).mean(0))
    model = uvit.create_model("xvit", depth=1, num_heads=2, embed_dim=16, img_size=8)
    torch.nn.init.zeros_(model.blocks[0].attn.qkv.weight[:16])
    found = layer_statistics(model, torch.randn(3, 3, 8, 8), 0)
    assert found["diagonal_mass"] == pytest.approx([1 / 5] * 2) and max(found["nonlinearity"]) < 1e-9


def test_nonlinearity_is_measured_head_by_head():
    model = uvit.create_model("uvit", depth=1, num_heads=2, embed_dim=16, img_size=8)
    with torch.no_grad():
        model.blocks[0].attn.qkv.weight[32:].normal_(0, 0.3)
        model.blocks[0].attn.qkv.bias[40:] = 20  # GELU is linear there
    first, second = layer_statistics(model, torch.randn(30, 3, 8, 8), 0)["nonlinearity"]
    assert first > 0.1 and second < 1e-6
