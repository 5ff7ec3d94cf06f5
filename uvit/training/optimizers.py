"""A recipe's optimiser, and which parameters it decays."""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from timm.optim.muon import Muon, zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.optim import AdamW

from uvit.training.recipes import Recipe


class Float32Muon(Muon):
    """timm's has no option but to orthogonalise in bfloat16, which many CPUs emulate at a tenth of the speed."""

    def step(self, closure: Any = None) -> Any:
        in_float32 = partial(zeropower_via_newtonschulz, dtype=torch.float32)
        with patch("timm.optim.muon.zeropower_via_newtonschulz", in_float32):
            return super().step(closure)


def make_optimizer(model: nn.Module, recipe: Recipe) -> Any:
    """Muon takes the matrices inside the blocks, and leaves the rest to its own AdamW."""
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        spared = not recipe.decay_all and (parameter.ndim < 2 or name in ("cls_token", "pos_embed"))
        muon = recipe.optimizer == "muon" and parameter.ndim == 2 and name.startswith("blocks.")
        groups.setdefault((spared, muon), []).append(parameter)
    settings = [
        {"params": parameters, "weight_decay": 0.0 if spared else recipe.weight_decay, "use_fallback": not muon}
        for (spared, muon), parameters in groups.items()
    ]
    return Float32Muon(settings, recipe.lr) if recipe.optimizer else AdamW(settings, recipe.lr, fused=True)
