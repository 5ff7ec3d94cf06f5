"""Dropout where the toy recipe puts it, with masks that are cheap on a CPU."""

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

# timm's names for the embedded tokens and the two residual branches. `mlp.drop1` would regularise ViT alone.
PLACES = ("pos_drop", "proj_drop", "drop2")
LEVELS = 2**16


class CheapDropout(nn.Dropout):
    """Dropout from 16 random bits a unit, so the rate is rounded to a multiple of 1/65536."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        # Seeding from torch's generator keeps manual_seed and gradient checkpointing in force.
        source = np.random.SFC64(int(torch.randint(2**62, ())))
        bits = source.random_raw(input.numel() // 4 + 1).view(np.uint16)[: input.numel()]
        dropped = min(round(self.p * LEVELS), LEVELS - 1)
        mask = torch.from_numpy((bits >= dropped).view(np.uint8)).to(input.dtype).mul_(LEVELS / (LEVELS - dropped))
        return input * mask.view(input.shape)


def set_dropout(model: VisionTransformer, rate: float) -> None:
    for module in [model, *model.blocks.modules()]:  # the tanh head has a drop2 as well
        for place in PLACES:
            if isinstance(getattr(module, place, None), nn.Dropout):
                setattr(module, place, CheapDropout(rate).train(module.training))
