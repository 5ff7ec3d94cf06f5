"""A model as a value: enough to build it, count it, and match its size to another's."""

import hashlib
import inspect
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from uvit.errors import UvitError
from uvit.models.architectures import ARCHITECTURES, Transformer, import_block
from uvit.models.registry import create_model

MATCH_TOLERANCE = 0.05


@dataclass(frozen=True)
class ModelSpec:
    arch: str
    depth: int
    num_heads: int
    embed_dim: int
    img_size: int
    patch_size: int
    pre_logits: bool = False
    mlp_ratio: float = 4.0
    source: str | None = None  # hash of the file that defines a user's block

    def __post_init__(self) -> None:
        if self.arch not in ARCHITECTURES:
            text = Path(inspect.getfile(import_block(self.arch))).read_bytes().replace(b"\r\n", b"\n")
            object.__setattr__(self, "source", hashlib.sha256(text).hexdigest())

    @property
    def shape(self) -> str:
        return f"{self.depth}x{self.num_heads}x{self.embed_dim}"

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "source"}

    def build(self, num_classes: int, **kwargs: Any) -> Transformer:
        return create_model(**self.arguments(), num_classes=num_classes, **kwargs)


def _skeleton(spec: ModelSpec, num_classes: int) -> Transformer:
    with torch.device("meta"):
        return spec.build(num_classes, weight_init="skip").eval()


@cache
def count_parameters(spec: ModelSpec, num_classes: int) -> int:
    return sum(parameter.numel() for parameter in _skeleton(spec, num_classes).parameters())


@cache
def count_macs(spec: ModelSpec, num_classes: int) -> int:
    """Multiply-accumulates of one image's whole forward pass, attention included."""
    model = _skeleton(spec, num_classes)
    with FlopCounterMode(display=False) as counter:
        model(torch.empty(1, 3, spec.img_size, spec.img_size, device="meta"))
    return counter.get_total_flops() // 2


def _nearest_multiple(spec: ModelSpec, field: str, unit: int, target: int, num_classes: int) -> ModelSpec:
    """Walk `field` in steps of `unit` for as long as that brings the parameter count closer to `target`."""

    def at(steps: int) -> ModelSpec:
        changes: dict[str, Any] = {field: steps * unit}
        return replace(spec, **changes)

    ratio = target / count_parameters(at(steps := max(1, getattr(spec, field) // unit)), num_classes)
    steps = max(1, round(steps * ratio ** (0.5 if field == "embed_dim" else 1)))
    while True:
        nearby = [near for near in (steps, steps - 1, steps + 1) if near > 0]
        best = min(nearby, key=lambda near: abs(count_parameters(at(near), num_classes) - target))
        if best == steps:
            return at(best)
        steps = best


@cache
def match_parameters(spec: ModelSpec, reference: ModelSpec, num_classes: int, solve: str = "width") -> ModelSpec:
    """`spec` with the "width" or "depth" that brings it within 5% of the parameter count of `reference`.

    A width is a multiple of the head count. Where that grid is too coarse, the nearest head count that fits is used.
    """
    target = count_parameters(reference, num_classes)
    head_counts = sorted(range(1, 2 * spec.num_heads + 1), key=lambda heads: abs(heads - spec.num_heads))
    for heads in head_counts if solve == "width" else [spec.num_heads]:
        field, unit = ("embed_dim", heads) if solve == "width" else ("depth", 1)
        found = _nearest_multiple(replace(spec, num_heads=heads), field, unit, target, num_classes)
        if abs(count_parameters(found, num_classes) / target - 1) <= MATCH_TOLERANCE:
            return found
    raise UvitError(f"No {solve} brings {spec.arch} within {MATCH_TOLERANCE:.0%} of {target:,} parameters")
