"""A model as a value: enough to build it and to count it."""

from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from uvit.models.architectures import ARCHITECTURES
from uvit.models.initialisation import Init
from uvit.models.language import LanguageModel
from uvit.models.registry import check_shape, create_model
from uvit.models.trial import Trial, macs_of, try_out
from uvit.models.user_blocks import import_block, parse_name
from uvit.system.errors import require

TRIAL_TOKENS = 256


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
    init: Init | None = None  # None is a std of 0.02
    source: str | None = None  # the hash of a user's block

    def __post_init__(self) -> None:
        grid = (1, 1) if self.context else (self.img_size, self.patch_size)
        check_shape(self.depth, self.num_heads, self.embed_dim, *grid, self.mlp_ratio)  # type: ignore[arg-type]
        if self.arch not in ARCHITECTURES and self.source is None:
            object.__setattr__(self, "arch", str(parse_name(self.arch)))
            object.__setattr__(self, "source", import_block(self.arch)[0])

    @property
    def shape(self) -> str:
        return f"{self.depth}x{self.num_heads}x{self.embed_dim}"

    @property
    def tokens(self) -> int:
        return self.context or ((self.img_size or 0) // (self.patch_size or 1)) ** 2 + 1

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "source" and value is not None}

    def build(self, num_classes: int, dropout: float = 0.0, **kwargs: Any) -> Any:
        unchanged = self.source is None or self.source == import_block(self.arch)[0]
        require(unchanged, f"The source of {self.arch} has changed since this job was asked for. Ask for it again.")
        arguments: dict[str, Any] = self.arguments() | kwargs | {"dropout": dropout}
        if context := arguments.pop("context", None):
            return LanguageModel(create_model(**arguments).blocks, self.embed_dim, context, num_classes, dropout)
        return create_model(**arguments, num_classes=num_classes)


def _examples(spec: ModelSpec, num_classes: int, count: int) -> Tensor:
    side = spec.img_size or 0
    return torch.randint(num_classes, (count, spec.context)) if spec.context else torch.randn(count, 3, side, side)


@cache
def trial(spec: ModelSpec, num_classes: int) -> Trial:
    """A user's block is run on real numbers, since which of its parts run may depend on them."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        examples = _examples(spec, num_classes, max(2, TRIAL_TOKENS // spec.tokens))
        return try_out(spec.arch, partial(spec.build, num_classes, dropout=0.1), examples)


def _skeleton(spec: ModelSpec, num_classes: int) -> Any:
    with torch.device("meta"):
        return spec.build(num_classes, weight_init="skip")


@cache
def count_parameters(spec: ModelSpec, num_classes: int) -> int:
    """The parameters that train."""
    if spec.source:
        return trial(spec, num_classes).parameters
    return sum(parameter.numel() for parameter in _skeleton(spec, num_classes).parameters())


@cache
def count_macs(spec: ModelSpec, num_classes: int) -> int:
    """Multiply-accumulates of the whole forward pass of one image, or one window of text, attention included."""
    if spec.source:
        return trial(spec, num_classes).macs
    with torch.device("meta"):
        examples = _examples(spec, num_classes, 1)
    return macs_of(_skeleton(spec, num_classes), examples)
