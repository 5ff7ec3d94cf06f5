"""The architectures: each is timm's VisionTransformer with a choice of layer."""

from functools import partial
from typing import Any

from timm.layers import LayerNorm, Mlp
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from uvit.models.attenfeed import AttenFeed, AttenFeedAfter, UnifiedBlock
from uvit.models.block_arguments import make_block
from uvit.models.dropout import set_dropout
from uvit.models.initialisation import Init, initialise, recording_defaults
from uvit.system.errors import require, require_choice

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "uvit": {"block_fn": UnifiedBlock},
    "xvit": {"block_fn": UnifiedBlock, "act_layer": nn.Identity},
    "vit": {},
    "vit-gelu": {"attn_layer": AttenFeed},
    "uvit-after": {"block_fn": UnifiedBlock, "attn_layer": AttenFeedAfter},
}


def require_trusted(arch: str, is_named: bool) -> None:
    """`arch` may come from a file's metadata, and no code is imported on a file's word."""
    require(
        arch in ARCHITECTURES or is_named,
        f"This model is built of the block {arch!r}. If you trust that code, name it: load_model(..., "
        f"arch={arch!r}), --arch beside --weights, or block_fn= for timm.",
    )


def require_vision_transformer(model: nn.Module) -> None:
    require(hasattr(model, "patch_embed"), f"This needs a Vision Transformer, not a {type(model).__name__}")


class Transformer(VisionTransformer):
    """A VisionTransformer of one of our architectures, or of a user's block. `create_model` explains the keywords."""

    def __init__(
        self,
        arch: str = "uvit",
        pre_logits: bool = False,
        norm_eps: float = 1e-6,
        init: Init | None = None,
        dropout: float | None = None,
        strict: bool = False,
        **kwargs: Any,
    ) -> None:
        require_trusted(arch, is_named="block_fn" in kwargs)
        require_choice("init", init or "fan_in", ["fan_in"])
        kwargs = {"norm_layer": partial(LayerNorm, eps=norm_eps), **ARCHITECTURES.get(arch, {}), **kwargs}
        if arch not in ARCHITECTURES:
            kwargs["block_fn"] = partial(make_block, arch, kwargs["block_fn"], kwargs["depth"], strict)
        if dropout is not None:
            kwargs["proj_drop_rate"] = dropout
        if (init or arch not in ARCHITECTURES) and not kwargs.get("weight_init"):
            with recording_defaults():
                super().__init__(**kwargs | {"weight_init": "skip"})
            initialise(self, init)
        else:
            super().__init__(**kwargs)
        if dropout is not None:
            set_dropout(self, dropout)
        self.tanh_head = pre_logits
        if pre_logits:
            self.reset_classifier(self.num_classes)
            _initialise(self.patch_embed)
            nn.init.normal_(self.cls_token, std=0.02)

    def get_classifier(self) -> nn.Module:
        return getattr(self.head, "fc2", self.head)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if self.tanh_head and num_classes:
            head = Mlp(self.embed_dim, self.embed_dim, num_classes, act_layer=nn.Tanh)
            self.head = _initialise(head.to(self.patch_embed.proj.weight))


def _initialise(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module
