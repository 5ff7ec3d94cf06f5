"""Running a transfer job: a linear probe or full fine-tuning, with the rate picked on held-out training data."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.data.augment import Augmentation
from uvit.data.catalogue import native_side
from uvit.data.feed import Feed, epoch_order
from uvit.data.splits import Data, Split, Subset
from uvit.jobs.kinds import Transfer
from uvit.jobs.records import Outcome
from uvit.jobs.train import fit
from uvit.training.checkpoints import Checkpoints
from uvit.training.machine import Machine
from uvit.training.step import Stepper

# Trains at a rate, on some data, as a named stage of the job.
Attempt = Callable[[float, Data, str], Outcome]


def feed_for(model: Any, data: Data, dataset: str, machine: Machine, settings: Augmentation | None = None) -> Feed:
    """`data` at the model's size and in its normalisation."""
    side, config = native_side(dataset), model.pretrained_cfg
    settings = settings or (Augmentation() if side else Augmentation("resized", crop_pct=config["crop_pct"]))
    size, statistics = model.patch_embed.img_size[0], (config["mean"], config["std"])
    return Feed(data, settings, size, statistics, machine.device, machine.workers, side)


@torch.no_grad()
def _features(model: Any, feed: Feed, split: Split, machine: Machine) -> tuple[Tensor, Tensor]:
    """[CLS] features and labels of a whole split. Each rank fills in its share."""
    features, labels = torch.zeros(len(split), model.embed_dim), torch.zeros(len(split), dtype=torch.long)
    start = sum(map(len, labels.tensor_split(machine.ranks)[: machine.rank]))
    for images, targets in feed.plain(split, machine.micro_batch(model), machine.rank, machine.ranks):
        rows, start = slice(start, start + len(images)), start + len(images)
        features[rows], labels[rows] = model.forward_head(model.forward_features(images), pre_logits=True), targets
    return machine.sum(features).to(machine.device), machine.sum(labels).to(machine.device)


def _prober(job: Transfer, model: Any, data: Data, machine: Machine) -> Attempt:
    feed = feed_for(model.to(machine.device), data, job.dataset, machine)
    computed = {split: _features(model, feed, split, machine) for split in (data.train, data.test)}

    def rows(split: Split) -> tuple[Tensor, ...]:
        return (
            tuple(part[split.indices] for part in computed[split.whole])
            if isinstance(split, Subset)
            else computed[split]
        )

    def attempt(rate: float, part: Data, stage: str) -> Outcome:
        (features, labels), recipe = rows(part.train), replace(job.recipe, lr=rate)
        # Still a linear map, but one that converges in a short schedule whatever the features' scale.
        mean, std = features.mean(0), features.std(0).nan_to_num() + 1e-6
        features = (features - mean) / std
        head = torch.nn.Linear(model.embed_dim, len(data.classes), device=machine.device)
        for parameter in head.parameters():
            torch.nn.init.zeros_(parameter)
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=recipe.weight_decay, fused=True)
        size = min(recipe.batch_size, len(labels))
        for epoch in range(recipe.epochs):
            batches = (
                torch.from_numpy(epoch_order(len(labels), size, job.seed, epoch)).to(machine.device).view(-1, size)
            )
            for step, batch in enumerate(batches, epoch * len(batches)):
                optimizer.param_groups[0]["lr"] = recipe.rate(step, len(batches))
                optimizer.zero_grad()
                F.cross_entropy(head(features[batch]), labels[batch]).backward()
                optimizer.step()
        features, labels = rows(part.test)
        correct = int((head((features - mean) / std).argmax(1) == labels).sum())
        metrics = {"top1": 100 * correct / len(labels), "evaluated": len(labels)}
        corrupt = [data.train.name(index) for index in sorted(feed.corrupt)]
        return Outcome(metrics=metrics, details={"corrupt_images": corrupt}, run={"precision": "fp32"})

    return attempt


def _fine_tuner(job: Transfer, backbone: Any, machine: Machine, checkpoints: Checkpoints, log_dir: Path) -> Attempt:
    feeds: dict[Split, Feed] = {}

    def attempt(rate: float, part: Data, stage: str) -> Outcome:
        if part.train not in feeds:
            feeds.clear()
            feeds[part.train] = feed_for(backbone, part, job.dataset, machine, job.recipe.augmentation)
        torch.manual_seed(job.seed)
        model = copy.deepcopy(backbone)
        model.reset_classifier(len(part.classes))
        stepper = Stepper(model, feeds[part.train], replace(job.recipe, lr=rate), job.seed, machine)
        return fit(
            f"{job.id}-{stage}", stepper, Checkpoints(checkpoints.folder / stage, checkpoints.fingerprint), log_dir
        )

    return attempt


def transfer(
    job: Transfer, model: Any, data: Data, machine: Machine, checkpoints: Checkpoints, log_dir: Path
) -> Outcome:
    if job.img_size and job.img_size != model.patch_embed.img_size[0]:
        model.set_input_size((job.img_size, job.img_size))  # resamples the position embeddings
    probing = job.kind == "probe"
    attempt = _prober(job, model, data, machine) if probing else _fine_tuner(job, model, machine, checkpoints, log_dir)
    held_out, rates = data.held_out(job.holdout), job.rates
    search = {rate: attempt(rate, held_out, f"lr{rate:g}") for rate in rates} if len(rates) > 1 else {}
    best = max(search, key=lambda rate: search[rate].metrics.get("top1", -1), default=rates[0])
    outcome = attempt(best, data, "final")
    outcome.metrics |= {"lr": best, "lr_at_edge": bool(search) and best in (rates[0], rates[-1])}
    outcome.details["search"] = [{"lr": rate, "top1": tried.metrics.get("top1")} for rate, tried in search.items()]
    if not probing:
        outcome.run["seconds"] += sum(tried.run["seconds"] for tried in search.values())
    return outcome
