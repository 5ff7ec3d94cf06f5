"""Linear layers that train through oneDNN. torch's default, MKL, runs AMD's AVX-512 CPUs at half their speed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows, inputs = gradient.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
        return _product(rows, weight.T).view(x.shape), _product(inputs.T, rows.T).T, rows.sum(0)


def linear(layer: nn.Linear, x: Tensor, rows: slice = slice(None)) -> Tensor:
    """The outputs `rows` of a layer that has a bias."""
    weight, bias = (layer.weight, layer.bias) if rows == slice(None) else (layer.weight[rows], layer.bias[rows])
    plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if isinstance(layer, OneDnnLinear) and layer.training and plain_fp32 and not torch.compiler.is_compiling():
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(self, input)


def onednn_pays(cpu_name: str) -> bool:
    """On an AMD CPU that has only AVX2, the default is at least as fast."""
    return "AMD" in cpu_name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_onednn(module: nn.Module) -> None:
    """Switch the linear layers of `module`, in place, if this build of torch has the kernel."""
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for layer in module.modules():
            if type(layer) is nn.Linear and layer.bias is not None:
                layer.__class__ = OneDnnLinear
