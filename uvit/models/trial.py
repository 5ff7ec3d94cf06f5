"""A trial pass through a model of a user's block: it finds slips before training, and measures what runs."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from uvit.system.errors import UvitError, require

PASSES = 2  # in training mode, where a block may skip a part of itself at random


@dataclass(frozen=True)
class Trial:
    parameters: int  # those that get a gradient
    macs: int  # for one example
    has_dropout: bool


def macs_of(model: nn.Module, examples: Tensor) -> int:
    """Multiply-accumulates of the forward pass, for one example."""
    # torch has no formula for its fused attention on a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.eval()(examples)
    return counter.get_total_flops() // 2 // len(examples)


def try_out(arch: str, build: Callable[[], Any], examples: Tensor) -> Trial:
    """Build the model and run it forwards and backwards. Whatever goes wrong becomes one error about the block."""
    try:
        return _measure(arch, build(), examples)
    except UvitError:
        raise
    except Exception as error:
        advice = " On text, a block's forward must take is_causal=True." if "'is_causal'" in str(error) else ""
        frames = traceback.extract_tb(error.__traceback__)
        module = arch.partition(":")[0].rpartition(".")[2]
        places = [f" at {each.filename}:{each.lineno}" for each in frames if each.filename.endswith(f"{module}.py")]
        raise UvitError(f"{arch} failed{''.join(places[-1:])}: {type(error).__name__}: {error}.{advice}") from error


def _measure(arch: str, model: Any, examples: Tensor) -> Trial:
    states: list[Tensor] = []  # of torch's generator, before and after each block

    def check_output(block: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        wanted = tuple(inputs[0].shape)
        require(found == wanted, f"{arch} must return a tensor of its input's shape, {wanted}, and returned {found}")
        states.append(torch.get_rng_state())

    for block in model.blocks:
        block.register_forward_pre_hook(lambda *_: states.append(torch.get_rng_state()))
        block.register_forward_hook(check_output)
    for _ in range(PASSES):
        logits = model.train()(examples)
        require(logits.isfinite().all(), f"{arch} returns NaN or infinity before any training")
        logits.square().mean().backward()
    has_dropout = not all(map(torch.equal, states[::2], states[1::2]))
    parameters = sum(each.numel() for each in model.parameters() if each.grad is not None)
    return Trial(parameters, macs_of(model, examples), has_dropout)
