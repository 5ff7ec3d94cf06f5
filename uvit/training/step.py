"""The optimiser step: one global batch, over any number of ranks and micro-batches."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.optim import param_groups_weight_decay
from torch import Tensor

from uvit.data.feed import Batch, Feed
from uvit.data.mixing import mix
from uvit.data.randomness import Stream, random_bits
from uvit.errors import require
from uvit.models.dropout import set_dropout
from uvit.models.linear import onednn_pays, use_onednn
from uvit.training.machine import Machine
from uvit.training.recipes import Recipe

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def batch_parts(batch_size: int, rank: int, ranks: int, micro_batch: int) -> list[np.ndarray]:
    """The positions in the global batch of each of this rank's micro-batches. Cuts fall between MixUp's pairs."""
    pairs = np.array_split(np.arange(0, batch_size, 2), ranks)[rank]
    starts = [part[0] for part in np.array_split(pairs, -(-2 * len(pairs) // micro_batch))]
    return np.split(np.arange(starts[0], min(pairs[-1] + 2, batch_size)), np.array(starts[1:], int) - starts[0])


class Stepper:
    def __init__(self, model: Any, feed: Feed, recipe: Recipe, seed: int, machine: Machine) -> None:
        images, batch_size = len(feed.data.train), recipe.batch_size
        require(
            batch_size <= images, f"The batch of {batch_size} exceeds the {images} training images. Lower --batch-size."
        )
        require(batch_size >= 2 * machine.ranks - 1, f"A batch of {batch_size} is too small for {machine.ranks} ranks")
        self.feed, self.recipe, self.seed, self.machine = feed, recipe, seed, machine
        self.steps_per_epoch = images // batch_size
        self.micro_batch = machine.micro_batch(model)
        self.parts = batch_parts(batch_size, machine.rank, machine.ranks, self.micro_batch)
        self.precision = machine.precision(recipe.precision)

        set_dropout(model, recipe.dropout)
        if machine.device.type == "cpu" and onednn_pays(machine.hardware()):
            use_onednn(model.blocks)
        model.set_grad_checkpointing(machine.runtime.grad_checkpointing)
        self.model = model.to(machine.device)
        self.parallel = machine.accelerator.prepare_model(model) if machine.ranks > 1 else model
        self.forward = torch.compile(self.parallel) if machine.runtime.compile else self.parallel
        self.parameters = list(model.parameters())
        spared = param_groups_weight_decay(model, recipe.weight_decay, model.no_weight_decay())
        groups = self.parameters if recipe.decay_all else spared
        self.optimizer: Any = torch.optim.AdamW(groups, recipe.lr, weight_decay=recipe.weight_decay, fused=True)
        self.scaler = torch.amp.GradScaler(machine.device.type, enabled=self.precision == "fp16")

    def autocast(self) -> Any:
        half = HALF_TYPES.get(self.precision)
        return torch.autocast(self.machine.device.type, half) if half else nullcontext()

    def steps(self, first: int, last: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Take steps `first` to `last` - 1, all in one epoch, yielding this rank's part of each step's loss and the
        gradient norm. Both stay on the device: nothing here waits for a GPU."""
        epoch, start = divmod(first, self.steps_per_epoch)
        size = self.recipe.batch_size
        positions = [batch * size + part for batch in range(start, start + last - first) for part in self.parts]
        batches = self.feed.training(self.seed, epoch, size, positions)
        self.model.train()
        for step in range(first, last):
            losses = [self._accumulate(next(batches), step, index) for index in range(len(self.parts))]
            yield torch.stack(losses).sum(), self._update(step)

    def _accumulate(self, batch: Batch, step: int, index: int) -> Tensor:
        machine, recipe = self.machine, self.recipe
        images, labels = batch
        images, partners, own = mix(images, labels, recipe.augmentation, self.seed, step)
        generator = torch.cuda if machine.device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(random_bits(self.seed, Stream.DROPOUT, step, machine.rank, index)[0]))
        more_to_come = index < len(self.parts) - 1
        with machine.accelerator.no_sync(self.parallel) if more_to_come else nullcontext():
            with self.autocast():
                logits = self.forward(images).float()
            shares = [(labels, own), (partners, 1 - own)] if own < 1 else [(labels, 1.0)]
            terms = [
                F.cross_entropy(logits, target, reduction="sum", label_smoothing=recipe.label_smoothing) * share
                for target, share in shares
            ]
            # Every image weighs the same, however the batch was cut. Ranks' gradients are averaged, hence × ranks.
            loss = torch.stack(terms).sum() / recipe.batch_size
            self.scaler.scale(loss * machine.ranks).backward()
        return loss.detach()

    def _update(self, step: int) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate(step, self.steps_per_epoch)
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.recipe.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.recipe.clip_norm, norm)
        if not self.scaler.is_enabled():
            # The flag by which a loss scaler has fused AdamW skip an update.
            self.optimizer.found_inf = (~norm.isfinite()).float()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
        return tensors | {f"scaler/{name}": torch.tensor(value) for name, value in self.scaler.state_dict().items()}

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
        if parts["scaler"]:
            self.scaler.load_state_dict(parts["scaler"])
