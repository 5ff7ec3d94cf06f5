"""Quicker ways for a CPU to compute what some of torch's functions compute."""

import ctypes
import platform
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.training.cpu_attention import ShortAttention

LEVELS = 2**16
FEWEST_ONEDNN_PRODUCTS = 2_000_000  # below this, setting oneDNN up takes longer than it saves
# Beyond these sizes of a head, torch's fused attention is the quicker.
MOST_NUMPY_PRODUCTS = 2**18  # queries × keys × width
MOST_TOKENS = 40  # for attention written out in torch
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc would hand each chunk's images back to the system, and fault their pages in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        mallopt(M_TRIM_THRESHOLD, 256 * 2**20)


def _is_eager() -> bool:
    """Whether a function is simply run: not compiled, autocast or transformed by torch.func."""
    is_transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return not (is_transformed or torch.is_autocast_enabled("cpu"))


def _dropout_factors(seed: Tensor, count: int, dropped: int) -> Tensor:
    """0 for a dropped unit, and for the others what keeps the mean."""
    bits = np.random.SFC64(int(seed)).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return torch.from_numpy((bits >= dropped).view(np.uint8) * np.float32(LEVELS / (LEVELS - dropped)))


# As an operator it survives torch.compile, whose own random numbers are slow on a CPU.
_dropout_operator = torch.library.custom_op("uvit::dropout_factors", _dropout_factors, mutates_args=())
_dropout_operator.register_fake(lambda seed, count, dropped: seed.new_empty(count, dtype=torch.float32))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """From 16 random bits a unit, so the rate is rounded to a multiple of 1/65536."""
    if inplace or not training or not 0 < p < 1:
        return F.dropout(input, p, training, inplace)
    draw = _dropout_operator if torch.compiler.is_compiling() else _dropout_factors
    # Seeding from torch's generator keeps manual_seed and gradient checkpointing in force.
    factors = draw(torch.randint(2**62, ()), input.numel(), min(round(p * LEVELS), LEVELS - 1))
    return input * factors.to(input.dtype).view_as(input)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2).contiguous()
        inputs = x.flatten(0, -2).contiguous()
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        # The first factor is transposed by a copy, so it should be the narrower one.
        of_weight = _product(inputs.T, rows.T).T if inputs.shape[1] < rows.shape[1] else _product(rows.T, inputs.T)
        of_x = _product(rows, weight.T).view(x.shape) if ctx.needs_input_grad[0] else None
        return of_x, of_weight, of_bias


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_plain = input.dtype == weight.dtype == torch.float32 and input.ndim >= weight.ndim == 2 and _is_eager()
    if is_plain and input.numel() * weight.shape[0] >= FEWEST_ONEDNN_PRODUCTS:
        return _OneDnnLinear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


def mkl_is_slow(cpu_name: str) -> bool:
    """torch's default, MKL, runs AMD's AVX-512 CPUs at half their speed. With only AVX2 it is at least as fast."""
    is_there = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_there and "AMD" in cpu_name and torch.backends.cpu.get_cpu_capability() == "AVX512"


@np.errstate(all="ignore")  # a step that overflows is the loop's to report
def numpy_baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float, alpha: float, out: Tensor) -> Tensor:
    """For Muon's stacks of small matrices, which oneDNN would take one at a time."""
    product = torch.from_numpy(batch1.numpy() @ np.ascontiguousarray(batch2.numpy()))
    torch.mul(product, alpha, out=out)
    return out.add_(input, alpha=beta) if beta else out


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **others: Any,
) -> Tensor:
    """Two products and a softmax, for a short sequence that needs nothing more."""
    if attn_mask is None and not (dropout_p or is_causal or others):
        if _suits_numpy(query, key, value):
            return ShortAttention.apply(query, key, value)
        if key.shape[-2] <= MOST_TOKENS:
            return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **others)


def _suits_numpy(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        _is_eager()
        and torch.get_num_threads() == 1  # numpy's small products would use only one
        and query.dtype == key.dtype == value.dtype in (torch.float32, torch.float64)
        and query.ndim == key.ndim == value.ndim == 4
        and query.shape[:2] == key.shape[:2] == value.shape[:2]
        and 0 < query.shape[2] * key.shape[2] * key.shape[3] <= MOST_NUMPY_PRODUCTS
    )


def gelu(input: Tensor, **options: Any) -> Tensor:
    """torch's quick kernel takes only contiguous tensors, and AttenFeed's values are a slice."""
    return F.gelu(input.contiguous(), **options)


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int) -> tuple[Tensor, ...]:
        ctx.dim, ctx.shape = dim, whole.shape
        ctx.order = sorted(range(whole.ndim), key=whole.stride, reverse=True)
        return whole.unbind(dim)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        whole = torch.empty_permuted(ctx.shape, ctx.order, dtype=gradients[0].dtype)
        for index, gradient in enumerate(gradients):
            whole.select(ctx.dim, index).copy_(gradient)
        return whole, None


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """timm parts q, k and v so. Gathering their gradients in the input's layout saves reordering them twice."""
    return _Unbind.apply(input, dim) if input.requires_grad and _is_eager() else input.unbind(dim)


def kernels(cpu_name: str) -> dict[Any, Any]:
    chosen = {F.dropout: dropout, F.scaled_dot_product_attention: attention, F.gelu: gelu, Tensor.unbind: unbind}
    return chosen | {F.linear: onednn_linear} if mkl_is_slow(cpu_name) else chosen


def muon_kernels(cpu_name: str) -> dict[Any, Any]:
    return {torch.baddbmm: numpy_baddbmm} if mkl_is_slow(cpu_name) and torch.get_num_threads() == 1 else {}
