"""How much a layer's attention and its FFN add: to the residual stream, and to the model's accuracy."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _outputs(model: Any, modules: list[nn.Module], images: Tensor) -> dict[nn.Module, Tensor]:
    seen: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda module, _, output: seen.update({module: output})))
        model(images)
    return seen


@torch.no_grad()
def branch_sizes(model: Any, images: Tensor) -> list[dict[str, float]]:
    """For each layer, the norm of each branch's output over that of the stream which leaves the layer."""
    outputs = _outputs(model, [module for block in model.blocks for module in (block, *block.children())], images)
    sizes = []
    for block in model.blocks:
        branches = {"attention": block.attn} | ({"ffn": block.mlp} if hasattr(block, "mlp") else {})
        sizes.append({name: float(outputs[each].norm() / outputs[block].norm()) for name, each in branches.items()})
    return sizes


def _put(constant: Tensor, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return constant.expand_as(output)


@torch.no_grad()
def ffn_ablations(model: Any, images: Tensor, batches: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """Top-1 of the whole model, with its FFNs switched off, and with each replaced by its mean output on `images`.

    The last keeps the shift that later layers expect, and loses only what depends on the image.
    """
    ffns = [block.mlp for block in model.blocks if hasattr(block, "mlp")]
    means = {ffn: output.mean(0) for ffn, output in _outputs(model, ffns, images).items()}

    def top1(constants: dict[nn.Module, Tensor]) -> float:
        with ExitStack() as hooks:
            for ffn, constant in constants.items():
                hooks.enter_context(ffn.register_forward_hook(partial(_put, constant)))
            hits = torch.cat([model(inputs).argmax(1) == labels for inputs, labels in batches])
        return 100 * int(hits.sum()) / len(hits)

    if not ffns:
        return {"top1": top1({})}
    zeros = {ffn: torch.zeros_like(mean) for ffn, mean in means.items()}
    return {"top1": top1({}), "top1_without_ffns": top1(zeros), "top1_with_mean_ffns": top1(means)}
