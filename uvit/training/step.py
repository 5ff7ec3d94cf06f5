"""The optimiser step: one global batch, over any number of ranks and micro-batches."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.data.feed import Batch
from uvit.data.randomness import Stream, random_bits
from uvit.system.errors import require
from uvit.training import cpu, gpu
from uvit.training.machine import Machine
from uvit.training.optimizers import make_optimizer
from uvit.training.recipes import Recipe
from uvit.training.tasks import Task


def batch_parts(batch_size: int, rank: int, ranks: int, micro_batch: int) -> list[np.ndarray]:
    """The positions in the global batch of each of this rank's micro-batches. Cuts fall between MixUp's pairs."""
    pairs = np.array_split(np.arange(0, batch_size, 2), ranks)[rank]
    starts = [part[0] for part in np.array_split(pairs, math.ceil(2 * len(pairs) / micro_batch))]
    return np.split(np.arange(starts[0], min(pairs[-1] + 2, batch_size)), np.array(starts[1:], int) - starts[0])


class Trainer:
    def __init__(self, model: Any, task: Task, recipe: Recipe, seed: int, machine: Machine) -> None:
        self.task = task
        self.recipe = recipe
        self.seed = seed
        self.machine = machine
        self.batch_size = min(recipe.batch_size, task.examples)
        require(self.batch_size >= 2 * machine.ranks - 1, f"The batch is too small for {machine.ranks} processes")
        self.steps_per_epoch = task.examples // self.batch_size
        self.total_steps = recipe.epochs * self.steps_per_epoch
        self.micro_batch = machine.micro_batch(model, task.tokens)
        self.parts = batch_parts(self.batch_size, machine.rank, machine.ranks, self.micro_batch)
        self.precision = machine.precision(recipe.precision)

        model.grad_checkpointing = machine.runtime.grad_checkpointing
        self.model = model.to(machine.device)
        fast = cpu.speed_up(model, machine.hardware) if machine.device.type == "cpu" else model
        self.parallel = machine.accelerator.prepare_model(fast) if machine.ranks > 1 else fast
        self.forward: Any = torch.compile(self.parallel) if machine.runtime.compile else self.parallel
        self.parameters = list(model.parameters())
        self.optimizer = make_optimizer(model, recipe)
        # On CUDA a scaler skips a non-finite update without a wait for the device, so there it is always on.
        scale = 2.0**16 if self.precision == "fp16" else 1.0
        self.scaler = torch.amp.GradScaler("cuda", scale, enabled=machine.device.type == "cuda")
        on_one_gpu = machine.device.type == "cuda" and machine.ranks == 1
        is_plain = on_one_gpu and not model.grad_checkpointing and gpu.can_replay(model)
        self.attention: Any = gpu.tiled_attention if is_plain and machine.runtime.compile else nullcontext
        # A replay is one whole batch, and cannot follow MixUp, whose draws are made on the host.
        mixes = recipe.augmentation.mixup or recipe.augmentation.cutmix
        self.replays = is_plain and len(self.parts) == 1 and not mixes
        self.replay: gpu.Replay | None = None

    def autocast(self) -> Any:
        half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(self.precision)
        return torch.autocast(self.machine.device.type, half) if half else nullcontext()

    def steps(self, first: int, last: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Take steps `first` to `last` - 1, all in one epoch, yielding this rank's part of each step's loss and the
        gradient norm. Both stay on the device: nothing here waits for a GPU."""
        epoch, start = divmod(first, self.steps_per_epoch)
        size = self.batch_size
        positions = [batch * size + part for batch in range(start, start + last - first) for part in self.parts]
        batches = self.task.training(self.seed, epoch, size, positions)
        self.parallel.train()
        for step in range(first, last):
            losses = [self._accumulate(next(batches), step, index) for index in range(len(self.parts))]
            yield torch.stack(losses).sum(), self._update(step)

    def _accumulate(self, batch: Batch, step: int, index: int) -> Tensor:
        machine = self.machine
        if self.replays and not self.replay:
            self.replay = gpu.Replay(partial(self._backward, step=step), batch, self.model)
        machine.seed_dropout(int(random_bits(self.seed, Stream.DROPOUT, step, machine.rank, index)[0]))
        more_to_come = index < len(self.parts) - 1
        with machine.accelerator.no_sync(self.parallel) if more_to_come else nullcontext():
            return self.replay(batch) if self.replay else self._backward(batch, step)

    def _backward(self, batch: Batch, step: int) -> Tensor:
        with self.autocast(), self.attention():
            loss = self.task.loss(self.forward, batch, self.seed, step) / self.batch_size
        # Every example weighs the same, however the batch was cut. Ranks' gradients are averaged, hence × ranks.
        self.scaler.scale(loss * self.machine.ranks).backward()
        return loss.detach()

    def _update(self, step: int) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate(step, self.steps_per_epoch)
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.recipe.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.recipe.clip_norm, norm)
        if self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            self.scaler.update(None if self.precision == "fp16" else 1.0)
        elif norm.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def evaluate(self, exact: bool = False) -> dict[str, float]:
        """Accuracy and loss, with each example counted once. `exact` means in fp32, whatever precision trains."""
        machine = self.machine
        totals = torch.zeros(3, device=machine.device)
        machine.use_tf32(not exact)
        for inputs, labels in self.task.evaluation(self.micro_batch, machine.rank, machine.ranks):
            with nullcontext() if exact else self.autocast(), nullcontext() if exact else self.attention():
                logits = self.model.eval()(inputs).float().flatten(0, -2)
                labels = labels.flatten()
            totals[0] += len(labels)
            totals[1] += (logits.argmax(1) == labels).sum()
            totals[2] += F.cross_entropy(logits, labels, reduction="sum")
        machine.use_tf32(True)
        count, correct, loss = machine.sum(totals).tolist()
        return {"top1": 100 * correct / count, "loss": loss / count, "evaluated": int(count)}

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": each for name, each in moments.items() if torch.is_tensor(each)}
        scaler = self.scaler.state_dict() if self.precision == "fp16" else {}
        return tensors | {f"scaler/{name}": torch.tensor(value) for name, value in scaler.items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        parts: dict[str, dict] = {"model": {}, "optimizer": {}, "scaler": {}}
        for key, tensor in tensors.items():
            owner, *path = key.split("/")
            if owner == "optimizer":
                parts[owner].setdefault(int(path[0]), {})[path[1]] = tensor
            else:
                parts[owner][path[0]] = tensor.item() if owner == "scaler" else tensor
        self.model.load_state_dict(parts["model"])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": parts["optimizer"]})
        if parts["scaler"] and self.precision == "fp16":
            self.scaler.load_state_dict(parts["scaler"])
