"""The optimiser step: one global batch, over any number of ranks and micro-batches."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.data.feed import Batch
from uvit.data.randomness import Stream, random_bits
from uvit.system.errors import require
from uvit.training import cpu, gpu
from uvit.training.fast_model import fast_model
from uvit.training.machine import Machine
from uvit.training.micro_batches import batch_parts, micro_batch_for
from uvit.training.optimizers import make_optimizer
from uvit.training.recipes import Recipe
from uvit.training.tasks import Task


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
        self.precision = machine.precision(recipe.precision)

        model.grad_checkpointing = machine.runtime.grad_checkpointing
        self.model = model.to(machine.device)
        self.micro_batch = micro_batch_for(model, task, self.batch_size, machine)
        self.parts = batch_parts(self.batch_size, machine.rank, machine.ranks, self.micro_batch)
        self.fast = fast_model(model, machine)
        self.parallel = machine.accelerator.prepare_model(self.fast) if machine.ranks > 1 else self.fast
        self.parameters = list(model.parameters())
        self.lr = torch.tensor(recipe.lr, device=machine.device)
        muon_kernels = cpu.muon_kernels(machine.hardware) if machine.device.type == "cpu" else {}
        self.optimizer = make_optimizer(model, recipe, self.lr, muon_kernels)
        self.scaler = torch.amp.GradScaler("cuda", enabled=self.precision == "fp16")

        is_one_pass = machine.ranks == len(self.parts) == 1 and not model.grad_checkpointing
        mixes = recipe.augmentation.mixup or recipe.augmentation.cutmix
        self.replays = machine.device.type == "cuda" and is_one_pass and not mixes and gpu.can_replay(model)
        self.replay: gpu.Replay | None = None

    def autocast(self) -> Any:
        half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(self.precision)
        return torch.autocast(self.machine.device.type, half, cache_enabled=False) if half else nullcontext()

    def steps(self, first: int, last: int) -> Iterator[Tensor]:
        """Take steps `first` to `last` - 1, all in one epoch. Each yields this rank's part of its loss, and the
        gradient norm. Both stay on the device: nothing here waits for a GPU."""
        epoch, start = divmod(first, self.steps_per_epoch)
        size = self.batch_size
        positions = [batch * size + part for batch in range(start, start + last - first) for part in self.parts]
        batches = self.task.training(self.seed, epoch, size, positions)
        self.parallel.train()
        return (self.step(step, batches) for step in range(first, last))

    def step(self, step: int, batches: Iterator[Batch]) -> Tensor:
        """Set the learning rate, go forward and backward over the micro-batches, clip, and update."""
        machine = self.machine
        self.lr.fill_(self.recipe.rate(step, self.steps_per_epoch))
        forward_and_backward = partial(self.forward_and_backward, step)
        losses = []
        for index in range(len(self.parts)):
            batch = next(batches)
            if self.replays and not self.replay:
                self.replay = gpu.Replay(forward_and_backward, batch, self.model)
            machine.seed(int(random_bits(self.seed, Stream.DROPOUT, step, machine.rank, index)[0]))
            with nullcontext() if index == len(self.parts) - 1 else machine.accelerator.no_sync(self.parallel):
                losses.append((self.replay or forward_and_backward)(batch))

        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.recipe.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.recipe.clip_norm, norm)
        self.optimizer.found_inf = (~norm.isfinite()).float()  # skips the update, with no wait for the device
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scaler.update()
        return torch.stack([torch.stack(losses).sum(), norm])

    def forward_and_backward(self, step: int, batch: Batch) -> Tensor:
        with self.autocast():
            loss = self.task.loss(self.parallel, batch, self.seed, step) / self.batch_size
        # Every example weighs the same, however the batch was cut. Ranks' gradients are averaged.
        self.scaler.scale(loss * self.machine.ranks).backward()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, exact: bool = False) -> dict[str, float]:
        """Accuracy and loss, with each example counted once. `exact` means the plain model, in fp32."""
        machine = self.machine
        model = (self.model if exact else self.fast).eval()
        totals = torch.zeros(3, device=machine.device)
        machine.seed(self.seed)  # a user's block may draw numbers here too
        machine.use_tf32(not exact)
        size = self.task.even_batch(self.micro_batch, machine.ranks)
        for inputs, labels in self.task.evaluation(size, machine.rank, machine.ranks):
            with nullcontext() if exact else self.autocast():
                logits = model(inputs).float().flatten(0, -2)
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
            tensors |= {f"optimizer/{index}/{name}": each for name, each in moments.items()}
        return tensors | {f"scaler/{name}": torch.tensor(value) for name, value in self.scaler.state_dict().items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        optimised = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        weights, scaler = {}, {}
        for key, tensor in tensors.items():
            match key.split("/"):
                case ["model", name]:
                    weights[name] = tensor
                case ["optimizer", index, name]:
                    self.optimizer.state[optimised[int(index)]][name] = tensor.to(self.machine.device, copy=True)
                case ["scaler", name]:
                    scaler[name] = tensor.item()
        self.model.load_state_dict(weights)
        if scaler:
            self.scaler.load_state_dict(scaler)
