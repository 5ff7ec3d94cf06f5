"""A recipe's optimiser, and which parameters it decays."""

from typing import Any

import torch
from timm.optim.muon import _COEFFICIENTS, get_lr_scale, zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.optim import AdamW

from uvit.training.fast_model import Kernels, Replacing
from uvit.training.recipes import Recipe

MOMENTUM = 0.95
NEWTON_SCHULZ = _COEFFICIENTS["quintic"]


class Muon(AdamW):
    """timm's Muon with its defaults, for the groups that have `stacks`; the other groups get AdamW.

    timm's own class takes one matrix at a time, and in bfloat16, which many CPUs emulate at a tenth of the speed.
    A stack is some parameters of one shape, and the number of matrices that each holds.
    """

    found_inf: Tensor | None = None  # as for torch's fused optimisers: 1 skips the update

    def __init__(self, groups: list[dict[str, Any]], lr: Tensor, kernels: Kernels) -> None:
        super().__init__(groups, lr, betas=(0.9, 0.95), eps=1e-7, fused=True)
        self.kernels = kernels

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for (_, pieces), parameters in group.get("stacks", {}).items():
                if used := [each for each in parameters if each.grad is not None]:
                    self._update(used, pieces, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, parameters: list[Tensor], pieces: int, lr: Tensor, weight_decay: float) -> None:
        gradients = torch.stack([each.grad for each in parameters])  # type: ignore[misc]
        for each in parameters:
            each.grad = None  # so that AdamW passes it by
            if "momentum_buffer" not in self.state[each]:
                self.state[each]["momentum_buffer"] = torch.zeros_like(each)
        buffers = [self.state[each]["momentum_buffer"] for each in parameters]
        before = torch.stack(buffers)
        momentum = before.lerp(gradients, 1 - MOMENTUM)
        if self.found_inf is not None:
            momentum = torch.where(self.found_inf > 0, before, momentum)
            lr = lr * (1 - self.found_inf)
        torch._foreach_copy_(buffers, momentum.unbind())

        matrices = momentum.view(pieces * len(parameters), -1, momentum.shape[-1])
        with Replacing(self.kernels):
            orthogonal = zeropower_via_newtonschulz(matrices, len(NEWTON_SCHULZ), NEWTON_SCHULZ, dtype=momentum.dtype)
        updates = orthogonal.reshape(momentum.shape).contiguous() * (lr * get_lr_scale(matrices.shape))
        torch._foreach_mul_(parameters, 1 - lr * weight_decay)
        torch._foreach_sub_(parameters, updates.unbind())


def make_optimizer(model: nn.Module, recipe: Recipe, lr: Tensor, muon_kernels: Kernels) -> Any:
    """Muon takes the matrices inside the blocks. All groups share the tensor `lr`."""
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        spared = not recipe.decay_all and (parameter.ndim < 2 or name in ("cls_token", "pos_embed"))
        muon = recipe.optimizer == "muon" and parameter.ndim == 2 and name.startswith("blocks.")
        group = groups.setdefault((spared, muon), {"params": [], "weight_decay": 0 if spared else recipe.weight_decay})
        group["params"].append(parameter)
        if muon:
            pieces = 3 if recipe.split_qkv and name.endswith(".qkv.weight") and len(parameter) % 3 == 0 else 1
            group.setdefault("stacks", {}).setdefault((parameter.shape, pieces), []).append(parameter)
    settings = list(groups.values())
    return Muon(settings, lr, muon_kernels) if recipe.optimizer else AdamW(settings, lr, fused=True)
