"""The starting weights of a model's blocks. What a user's block sets for itself is left as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from timm.layers import trunc_normal_
from timm.models import named_apply
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

Init = Literal["fan_in"]
# The layers that we initialise, and the method with which torch gives each its default weights.
RESET_METHODS = {nn.Linear: "reset_parameters", nn.MultiheadAttention: "_reset_parameters"}


@contextmanager
def recording_defaults() -> Iterator[None]:
    """Each layer made in this context keeps a copy of torch's default weights, as `default_weights`.

    A weight that later differs from its copy was set on purpose, in whichever way.
    """

    def reset_and_record(layer: Any, method: str) -> None:
        getattr(type(layer), method)(layer)
        delattr(layer, method)
        layer.default_weights = {name: each.detach().clone() for name, each in layer.named_parameters(recurse=False)}

    def watch(layer: nn.Module, name: str, parameter: Tensor) -> None:
        for kind, method in RESET_METHODS.items():
            is_stock = isinstance(layer, kind) and getattr(type(layer), method) is getattr(kind, method)
            if is_stock and not hasattr(layer, "default_weights"):
                setattr(layer, method, partial(reset_and_record, layer, method))

    with register_module_parameter_registration_hook(watch):
        yield


@torch.no_grad()
def initialise(model: Any, init: Init | None) -> None:
    """timm's initialisation, draw for draw, of a model that was made under `recording_defaults`.

    With "fan_in", the blocks' weights have a standard deviation of 1/sqrt(fan_in) in place of 0.02.
    """

    def initialise_layer(module: Any, name: str) -> None:
        for key, default in vars(module).pop("default_weights", {}).items():
            current = dict(module.named_parameters(recurse=False)).get(key)
            if current is None or current.shape != default.shape:
                continue
            drawn = torch.zeros_like(current)
            if drawn.ndim == 2 and init == "fan_in" and name.startswith("blocks."):
                drawn.normal_(std=drawn.shape[1] ** -0.5)
            elif drawn.ndim == 2:
                trunc_normal_(drawn, std=0.02)
            current.copy_(torch.where(current == default, drawn, current))
        if hasattr(module, "init_weights"):
            module.init_weights()

    if model.pos_embed is not None:
        trunc_normal_(model.pos_embed, std=0.02)
    for token in (model.cls_token, model.reg_token):
        if token is not None:
            token.normal_(std=1e-6)
    named_apply(initialise_layer, model)
    if model.fix_init:
        model.fix_init_weight()
