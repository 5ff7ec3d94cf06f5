import pytest
import torch
import torch.nn.functional as F
from timm.layers import Attention

from uvit.report.propositions import LAMBDA, head, masked_heads, relative_error, self_focused_head, to_attenfeed


@pytest.fixture
def drawn():
    return 4 * F.normalize(torch.randn(1, 10, 16).double(), dim=-1), *(torch.randn(4, 16, 16).double() / 4)


def test_proposition_4_1_and_the_mixture_of_ffns(drawn):
    x, w_q, w_k, w_v, w_o = drawn
    ffn = F.gelu(x @ w_v) @ w_o
    assert relative_error(self_focused_head(w_v, w_o, 200)(x), ffn) < 1e-12
    torch.testing.assert_close(head(w_q, w_k, w_v, w_o)(x), (x @ w_q @ w_k.T @ x.mT / 4).softmax(-1) @ ffn)


def test_proposition_4_2_gives_half_an_attention_head(drawn):
    x, w_q, w_k, w_v, w_o = drawn
    attention = F.scaled_dot_product_attention(x @ w_q, x @ w_k, x @ w_v * 1e-6) @ w_o
    assert relative_error(head(w_q, w_k, w_v * 1e-6, w_o)(x), attention) == pytest.approx(0.5, abs=1e-4)
    assert relative_error(head(w_q, w_k, w_v * 1e-6, 2 * w_o)(x), attention) < 1e-4


def test_proposition_4_3_needs_the_zero_token_and_other_weights(drawn):
    (x,), _, _, w_v, w_o = drawn
    torch.testing.assert_close(masked_heads(x, w_v, w_o), F.silu(x @ w_v) @ w_o)
    torch.testing.assert_close(masked_heads(x, w_v, w_o, zero_token=False), x @ w_v @ w_o)
    target = self_focused_head(w_v, w_o, 200)(x[None])[0]
    assert relative_error(masked_heads(x, LAMBDA * w_v, w_o / LAMBDA), target) < 0.03
    assert relative_error(masked_heads(x, w_v, LAMBDA * w_o), target) > 0.3


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_attention_converts_to_attenfeed(drawn, dtype, error):
    attention, x = Attention(16, 4, qkv_bias=True).to(dtype), drawn[0].to(dtype)
    assert relative_error(to_attenfeed(attention, 12)(x), attention(x)) < error
