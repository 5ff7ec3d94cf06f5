import torch
import torch.nn.functional as F
from harness import run_notebook
from pytest import approx


def test_the_propositions_and_their_corrections(drawn):
    names = run_notebook("propositions")
    focus, small, heads, conversion = (
        {line.get_label(): line.get_ydata() for line in figure.axes[0].lines} for figure in drawn
    )
    assert focus["As printed"][0] > 0.1 and focus["As printed"][-1] == 1e-12
    assert small["As printed"][0] == approx(0.5) and small["Corrected: $W_O$ doubled"][0] < 1e-4
    assert heads["Corrected"][-1] < 0.03 and heads["Printed weights, with the zero token"][-1] > 0.3
    assert conversion["float64"][-1] == 1e-12 and conversion["float32"][-1] < 1e-4 < 1e-2 < conversion["bfloat16"][-1]

    (x,), w_v, w_o = names["x"], names["w_v"], names["w_o"]
    torch.testing.assert_close(names["masked_heads"](w_v, w_o), F.silu(x @ w_v) @ w_o)
    torch.testing.assert_close(names["masked_heads"](w_v, w_o, zero_token=False), x @ w_v @ w_o)
