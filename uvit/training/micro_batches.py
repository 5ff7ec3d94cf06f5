"""How a global batch is cut between ranks and forward passes, without changing what is computed."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from uvit.system.errors import require
from uvit.training.gpu import is_ours
from uvit.training.machine import Machine
from uvit.training.tasks import Task


def batch_parts(batch_size: int, rank: int, ranks: int, micro_batch: int) -> list[np.ndarray]:
    """The positions in the global batch of each of this rank's micro-batches. Cuts fall between MixUp's pairs."""
    pairs = np.array_split(np.arange(0, batch_size, 2), ranks)[rank]
    starts = [part[0] for part in np.array_split(pairs, math.ceil(2 * len(pairs) / micro_batch))]
    return np.split(np.arange(starts[0], min(pairs[-1] + 2, batch_size)), np.array(starts[1:], int) - starts[0])


@torch.no_grad()
def uses_batch_statistics(model: nn.Module, task: Task, machine: Machine) -> bool:
    """Whether an example's output in training depends on the others of its batch, as with BatchNorm."""
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return True
    if is_ours(model):
        return False
    trial = copy.deepcopy(model).train()
    machine.seed(0)
    for parameter in trial.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))  # opens a gate that starts at zero
    inputs, _ = next(task.training(0, 0, task.examples, [np.arange(min(4, task.examples))]))
    outputs = []
    for batch in (inputs, inputs[:1].expand_as(inputs).contiguous()):
        machine.seed(0)
        outputs.append(trial(batch)[0])
    return not torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-4, equal_nan=True)


def micro_batch_for(model: Any, task: Task, batch_size: int, machine: Machine) -> int:
    if not uses_batch_statistics(model, task, machine):
        return machine.micro_batch(model, task.tokens)
    require(
        machine.ranks == 1 and (machine.runtime.micro_batch or batch_size) >= batch_size,
        "This block uses statistics of its batch, so a part of a batch would give another result. "
        "Train it in one process, and without --micro-batch.",
    )
    return batch_size + batch_size % 2
