"""A model as a value: enough to build it, count it, and match its size to another's."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from uvit.models.architectures import ARCHITECTURES
from uvit.models.language import LanguageModel
from uvit.models.registry import check_shape, create_model
from uvit.models.user_blocks import import_block
from uvit.system.errors import UvitError, require

MATCH_TOLERANCE = 0.05


@dataclass(frozen=True)
class ModelSpec:
    arch: str
    depth: int
    num_heads: int
    embed_dim: int
    img_size: int | None = None
    patch_size: int | None = None
    pre_logits: bool = False
    mlp_ratio: float = 4.0
    qk_norm: bool | None = None
    context: int | None = None  # a language model has this, in characters, and no image
    source: str | None = None  # the hash of a user's block

    def __post_init__(self) -> None:
        grid = (1, 1) if self.context else (self.img_size, self.patch_size)
        check_shape(self.depth, self.num_heads, self.embed_dim, *grid, self.mlp_ratio)  # type: ignore[arg-type]
        if self.arch not in ARCHITECTURES and self.source is None:
            object.__setattr__(self, "source", import_block(self.arch)[0])

    @property
    def shape(self) -> str:
        return f"{self.depth}x{self.num_heads}x{self.embed_dim}"

    @property
    def tokens(self) -> int:
        return self.context or ((self.img_size or 0) // (self.patch_size or 1)) ** 2 + 1

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "source" and value is not None}

    def build(self, num_classes: int, **kwargs: Any) -> Any:
        unchanged = self.source is None or self.source == import_block(self.arch)[0]
        require(unchanged, f"The source of {self.arch} has changed since this job was asked for. Ask for it again.")
        arguments = self.arguments() | kwargs
        if context := arguments.pop("context", None):
            return LanguageModel(create_model(**arguments).blocks, self.embed_dim, context, num_classes)
        return create_model(**arguments, num_classes=num_classes)


def _skeleton(spec: ModelSpec, num_classes: int) -> Any:
    with torch.device("meta"):
        return spec.build(num_classes, weight_init="skip").eval()


@cache
def count_parameters(spec: ModelSpec, num_classes: int) -> int:
    return sum(parameter.numel() for parameter in _skeleton(spec, num_classes).parameters())


@cache
def count_macs(spec: ModelSpec, num_classes: int) -> int:
    """Multiply-accumulates of the whole forward pass of one image, or one window of text, attention included."""
    model = _skeleton(spec, num_classes)
    side = spec.img_size or 0
    example = torch.empty(1, spec.context, dtype=torch.long) if spec.context else torch.empty(1, 3, side, side)
    with FlopCounterMode(display=False) as counter:
        model(example.to("meta"))
    return counter.get_total_flops() // 2


def is_matched(spec: ModelSpec, reference: ModelSpec, num_classes: int) -> bool:
    return abs(count_parameters(spec, num_classes) / count_parameters(reference, num_classes) - 1) <= MATCH_TOLERANCE


def _nearest_width(spec: ModelSpec, heads: int, target: int, num_classes: int) -> ModelSpec:
    """Walk the width in steps of `heads` for as long as that brings the parameter count closer to `target`."""

    def at(steps: int) -> ModelSpec:
        return replace(spec, embed_dim=steps * heads, num_heads=heads)

    ratio = target / count_parameters(at(steps := max(1, spec.embed_dim // heads)), num_classes)
    steps = max(1, round(steps * ratio**0.5))
    while True:
        nearby = [near for near in (steps, steps - 1, steps + 1) if near > 0]
        best = min(nearby, key=lambda near: abs(count_parameters(at(near), num_classes) - target))
        if best == steps:
            return at(best)
        steps = best


@cache
def match_parameters(spec: ModelSpec, reference: ModelSpec, num_classes: int) -> ModelSpec:
    """`spec` with the width that brings it within 5% of the parameter count of `reference`.

    A width is a multiple of the head count. Where that grid is too coarse, the nearest head count that fits is used.
    """
    target = count_parameters(reference, num_classes)
    for heads in sorted(range(1, 2 * spec.num_heads + 1), key=lambda heads: abs(heads - spec.num_heads)):
        found = _nearest_width(spec, heads, target, num_classes)
        if is_matched(found, reference, num_classes):
            return found
    raise UvitError(f"No width brings {spec.arch} within {MATCH_TOLERANCE:.0%} of {target:,} parameters")
