"""A linear probe or full fine-tuning, with the learning rate picked on a validation split."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from uvit.data.augment import Augmentation
from uvit.data.catalogue import CATALOGUE
from uvit.data.feed import Batch, Feed, share_of
from uvit.data.splits import Data, Split
from uvit.models.dropout import set_dropout
from uvit.runs.job import Job
from uvit.runs.sweep import is_at_edge, select, sweep, validation_score
from uvit.runs.train import fit
from uvit.system.errors import require
from uvit.training.checkpoints import Checkpoints
from uvit.training.machine import Machine
from uvit.training.step import Trainer
from uvit.training.tasks import Features, Images, Task


def feed_for(model: Any, data: Data, machine: Machine, settings: Augmentation | None = None) -> Feed:
    """`data` at the model's size and in its normalisation."""
    name = data.identity["name"]
    config = model.pretrained_cfg
    side = CATALOGUE[name].side if name in CATALOGUE else None
    settings = settings or (Augmentation() if side else Augmentation("resized", crop_pct=config["crop_pct"]))
    size = model.patch_embed.img_size[0]
    statistics = config["mean"], config["std"]
    return Feed(data, settings, size, statistics, machine.device, machine.workers, side)


@torch.no_grad()
def _features(model: Any, feed: Feed, split: Split, machine: Machine) -> Batch:
    """[CLS] features and labels of a whole split. Each rank fills in its share."""
    features = torch.zeros(len(split), model.embed_dim)
    share = machine.micro_batch(model, model.patch_embed.num_patches + 1), machine.rank, machine.ranks
    for rows, (images, _) in zip(share_of(len(split), *share), feed.plain(split, *share), strict=True):
        features[rows] = model.forward_head(model.forward_features(images), pre_logits=True)
    return machine.sum(features).to(machine.device), split.labels.to(machine.device)


def _probing(job: Job, backbone: Any, data: Data, held_out: Any, machine: Machine) -> tuple[Callable, Task, Task]:
    feed = feed_for(backbone.to(machine.device), data, machine)
    train, test = (_features(backbone, feed, split, machine) for split in (data.train, data.test))
    kept, held = ((train[0][part.indices], train[1][part.indices]) for part in (held_out.train, held_out.test))

    def new_model() -> torch.nn.Module:
        head = torch.nn.Linear(backbone.embed_dim, len(data.classes))
        for parameter in head.parameters():
            torch.nn.init.zeros_(parameter)
        return head

    return new_model, Features(kept, held), Features(train, test)


def _fine_tuning(job: Any, backbone: Any, data: Data, held_out: Data, machine: Machine) -> tuple[Callable, Task, Task]:
    def new_model() -> torch.nn.Module:
        model = copy.deepcopy(backbone)
        model.reset_classifier(len(data.classes))
        set_dropout(model, job.recipe.dropout)
        return model

    feeds = (feed_for(backbone, part, machine, job.recipe.augmentation) for part in (held_out, data))
    validation, final = (Images(feed, job.recipe, backbone.patch_embed.num_patches + 1) for feed in feeds)
    return new_model, validation, final


def transfer(job: Any, backbone: Any, data: Data, machine: Machine, checkpoints: Checkpoints) -> dict[str, Any]:
    if job.img_size and job.img_size != backbone.patch_embed.img_size[0]:
        patch = backbone.patch_embed.patch_size[0]
        require(job.img_size % patch == 0, f"{job.img_size} px is not a multiple of the patch size {patch}")
        backbone.set_input_size((job.img_size, job.img_size))  # resamples the position embeddings
    method = _probing if job.kind == "probe" else _fine_tuning
    new_model, validation, final = method(job, backbone, data, data.held_out(job.holdout), machine)
    stages: dict[str, dict[str, Any]] = {}

    def attempt(stage: str, task: Task, rate: float) -> dict[str, Any]:
        torch.manual_seed(job.seed)
        trainer = Trainer(new_model(), task, replace(job.recipe, lr=rate), job.seed, machine)
        stages[stage] = fit(f"{job.id}-{stage}", trainer, replace(checkpoints, folder=checkpoints.folder / stage))
        return stages[stage]["metrics"]

    grid = job.rates if len(job.rates) > 1 else ()
    extend = bool(job.extend)
    scores = sweep(grid, lambda rate: validation_score(attempt(f"lr{rate:g}", validation, rate)), extend)
    best = select(scores) or job.rates[0]
    attempt("final", final, best).update(lr=best, lr_at_edge=is_at_edge(scores))
    found = stages["final"]
    runs = {stage: each["run"] for stage, each in stages.items()}
    found["details"]["search"] = [{"lr": rate, "top1": score} for rate, score in sorted(scores.items())]
    found["run"] = found["run"] | {
        "seconds": round(sum(run["seconds"] for run in runs.values()), 1),
        "launches": [{"stage": stage, **launch} for stage, run in runs.items() for launch in run["launches"]],
    }
    return found
