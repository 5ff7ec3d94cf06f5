"""`create_model`, and the names under which timm finds our models."""

from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.vision_transformer import checkpoint_filter_fn

from uvit.models.architectures import ARCHITECTURES, Transformer
from uvit.models.initialisation import Init
from uvit.models.user_blocks import import_block
from uvit.system.errors import require, require_within

# Table 1, as (layers, heads, width).
VIT_SHAPES = {"small": (12, 6, 384), "base": (12, 12, 768), "large": (24, 16, 1024)}
UVIT_SHAPES = {"small": (12, 8, 640), "base": (12, 16, 1280), "large": (28, 20, 1600)}
ANY_SHAPE = "attenfeed_custom"

_TABLE1 = {
    f"{arch}_{scale}_patch16_224": {"arch": arch, "depth": depth, "num_heads": heads, "embed_dim": dim}
    for arch in ("uvit", "xvit")
    for scale, (depth, heads, dim) in UVIT_SHAPES.items()
}
_PREPROCESSING = {
    "num_classes": 1000,
    "input_size": (3, 224, 224),
    "fixed_input_size": True,
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "first_conv": "patch_embed.proj",
    "classifier": "head",
}
# timm looks this name up in the module that registers a model.
default_cfgs = generate_default_cfgs({name: dict(_PREPROCESSING) for name in (*_TABLE1, ANY_SHAPE)})


def _register(name: str, defaults: dict[str, Any]) -> Any:
    def build(pretrained: bool = False, **kwargs: Any) -> Transformer:
        require(
            not pretrained or kwargs.get("pretrained_cfg") or kwargs.get("pretrained_cfg_overlay"),
            f"There are no ImageNet weights for {name} yet. Use pretrained=False, or uvit.load_model(your_run).",
        )
        features = {"out_indices": kwargs.pop("out_indices", 3), "feature_cls": "getter"}
        arguments = {"pretrained_filter_fn": checkpoint_filter_fn, "feature_cfg": features, **defaults, **kwargs}
        return build_model_with_cfg(Transformer, name, pretrained, **arguments)

    build.__name__ = name
    return register_model(build)


_BUILDERS = {name: _register(name, defaults) for name, defaults in {**_TABLE1, ANY_SHAPE: {}}.items()}


def create_model(
    arch: str,
    depth: int = 6,
    num_heads: int = 4,
    embed_dim: int = 128,
    img_size: int = 32,
    patch_size: int = 4,
    num_classes: int = 10,
    pre_logits: bool = False,
    init: Init | None = None,
    dropout: float | None = None,
    **kwargs: Any,
) -> Transformer:
    """Build "uvit", "xvit", "vit", a control, or "module:Block". Other keywords are timm's VisionTransformer's.

    `pre_logits=True` makes a toy model: a Linear-tanh-Linear head, and std 0.02 for every layer and token.
    `init="fan_in"` gives the Linear layers inside the blocks a std of 1/sqrt(fan_in). `dropout` falls on the embedded
    tokens and on each branch's output.
    """
    shape = {"depth": depth, "num_heads": num_heads, "embed_dim": embed_dim, "patch_size": patch_size}
    check_shape(**shape, img_size=img_size, mlp_ratio=kwargs.get("mlp_ratio", 4))
    if arch not in ARCHITECTURES:
        kwargs |= {"block_fn": import_block(arch)[1], "strict": True}
    kwargs |= {"pre_logits": pre_logits, "init": init, "dropout": dropout}
    return _BUILDERS[ANY_SHAPE](arch=arch, img_size=img_size, num_classes=num_classes, **shape, **kwargs)


def check_shape(depth: int, num_heads: int, embed_dim: int, img_size: Any, patch_size: int, mlp_ratio: float) -> None:
    require_within("depth", depth, 1, 256)
    require_within("The width", embed_dim, 1, 8192)
    require_within("The number of heads", num_heads, 1, embed_dim)
    require_within("mlp_ratio", mlp_ratio, 0.01, 64)
    require_within("patch_size", patch_size, 1, 256)
    require(embed_dim % num_heads == 0, f"The width {embed_dim} is not a multiple of the {num_heads} heads")
    require(embed_dim * mlp_ratio >= 1, f"An mlp_ratio of {mlp_ratio} leaves the FFN no units")
    for side in (img_size,) if isinstance(img_size, int) else img_size:
        require_within("img_size", side, 1, min(2048, 128 * patch_size))
        require(side % patch_size == 0, f"{side} px is not a multiple of the patch size {patch_size}")
