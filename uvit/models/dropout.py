"""Dropout where the toy recipe puts it, with masks that are cheap on a CPU."""

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

# timm's names for the embedded tokens and the two residual branches. `mlp.drop1` would regularise ViT alone.
PLACES = ("pos_drop", "proj_drop", "drop2")
LEVELS = 2**16


@torch.library.custom_op("uvit::kept_units", mutates_args=())
def _kept_units(seed: Tensor, count: int, dropped: int) -> Tensor:
    """Ones and zeros. As an operator it survives torch.compile, whose own random numbers are slow on a CPU."""
    bits = np.random.SFC64(int(seed)).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return torch.from_numpy((bits >= dropped).view(np.uint8))


_kept_units.register_fake(lambda seed, count, dropped: seed.new_empty(count, dtype=torch.uint8))


class CheapDropout(nn.Dropout):
    """Dropout from 16 random bits a unit, so the rate is rounded to a multiple of 1/65536."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu):
            return super().forward(input)
        dropped = min(round(self.p * LEVELS), LEVELS - 1)
        # Seeding from torch's generator keeps manual_seed and gradient checkpointing in force.
        kept = _kept_units(torch.randint(2**62, ()), input.numel(), dropped)
        return input * kept.to(input.dtype).mul_(LEVELS / (LEVELS - dropped)).view(input.shape)


def set_dropout(model: VisionTransformer, rate: float) -> None:
    for module in [model, *model.blocks.modules()]:  # the tanh head has a drop2 as well
        for place in PLACES:
            if isinstance(getattr(module, place, None), nn.Dropout):
                setattr(module, place, CheapDropout(rate).train(module.training))
