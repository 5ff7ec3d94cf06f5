"""A linear probe or full fine-tuning, with the learning rate picked on a validation split."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from uvit.data.augment import Augmentation
from uvit.data.catalogue import CATALOGUE
from uvit.data.feed import Batch, Feed, share_of
from uvit.data.splits import Data, Split
from uvit.models.dropout import set_dropout
from uvit.models.registry import create_model
from uvit.models.weights import WEIGHTS_FILE, save_transferred
from uvit.runs.overrides import override_recipe
from uvit.runs.sweep import Search, Trial, learning_rates, validation_score
from uvit.runs.train import classifiers, fit, preprocessing, restore_class_order
from uvit.system.errors import require
from uvit.system.storage import file_hash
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


class _Probe:
    """A linear head on frozen features."""

    def __init__(self, job: Any, backbone: Any, data: Data, held_out: Any, machine: Machine) -> None:
        self.backbone = backbone.to(machine.device)
        self.classes = len(data.classes)
        self.feed = feed_for(backbone, data, machine)
        train, test = (_features(backbone, self.feed, split, machine) for split in (data.train, data.test))
        kept, held = ((train[0][part.indices], train[1][part.indices]) for part in (held_out.train, held_out.test))
        self.validation, self.final = Features(kept, held), Features(train, test)

    def new_model(self) -> torch.nn.Module:
        head = torch.nn.Linear(self.backbone.embed_dim, self.classes)
        for parameter in head.parameters():
            torch.nn.init.zeros_(parameter)
        return head

    @torch.no_grad()
    def whole_model(self, head: Any) -> torch.nn.Module:
        """The backbone with `head`, into which the standardisation of the features is folded."""
        self.backbone.tanh_head = False
        self.backbone.reset_classifier(self.classes)
        weight = head.weight / self.final.std
        for classifier in classifiers(self.backbone):
            classifier.load_state_dict({"weight": weight, "bias": head.bias - weight @ self.final.mean})
        return self.backbone


class _FineTuning:
    def __init__(self, job: Any, backbone: Any, data: Data, held_out: Data, machine: Machine) -> None:
        self.backbone = with_dropout(backbone, job.recipe.dropout)
        self.classes = len(data.classes)
        feeds = (feed_for(backbone, part, machine, job.recipe.augmentation) for part in (held_out, data))
        self.validation, self.final = (Images(feed, job.recipe, backbone.patch_embed.num_patches + 1) for feed in feeds)
        self.feed = self.final.feed

    def new_model(self) -> torch.nn.Module:
        model = copy.deepcopy(self.backbone)
        model.reset_classifier(self.classes)
        return model

    def whole_model(self, model: Any) -> torch.nn.Module:
        return model


def with_dropout(backbone: Any, rate: float) -> Any:
    if rate and ":" in backbone.model_args.get("arch", ""):  # a user's block is told the rate when it is made
        arguments = backbone.model_args | {"img_size": backbone.patch_embed.img_size[0], "dropout": rate}
        backbone.blocks, trained = create_model(**arguments).blocks, backbone.blocks
        backbone.blocks.load_state_dict(trained.state_dict())
    set_dropout(backbone, rate)
    return backbone


def transfer(
    job: Any, backbone: Any, data: Data, machine: Machine, checkpoints: Checkpoints, folder: Path
) -> dict[str, Any]:
    """Returns those parts of a record, and keeps the model in `folder`."""
    if job.img_size and job.img_size != backbone.patch_embed.img_size[0]:
        patch = backbone.patch_embed.patch_size[0]
        require(job.img_size % patch == 0, f"{job.img_size} px is not a multiple of the patch size {patch}")
        backbone.set_input_size((job.img_size, job.img_size))  # resamples the position embeddings
    method = (_Probe if job.kind == "probe" else _FineTuning)(job, backbone, data, data.held_out(job.holdout), machine)
    stages: dict[str, dict[str, Any]] = {}

    def attempt(stage: str, task: Task, trial: Trial) -> torch.nn.Module:
        torch.manual_seed(job.seed)
        trainer = Trainer(method.new_model(), task, override_recipe(job.recipe, trial), job.seed, machine)
        stages[stage] = fit(f"{job.id}-{stage}", trainer, replace(checkpoints, folder=checkpoints.folder / stage))
        return trainer.model

    def score(trial: Trial) -> float:
        attempt(stage := f"lr{trial['lr']:g}", method.validation, trial)
        return validation_score(stages[stage]["metrics"])

    search = Search([learning_rates(job.rates, bool(job.extend))], score) if len(job.rates) > 1 else None
    best = (search and search.best) or {"lr": job.rates[0]}
    trained = attempt("final", method.final, best)
    found = stages["final"]
    found["metrics"].update(best, lr_at_edge=bool(search and search.is_at_edge))
    runs = {stage: each["run"] for stage, each in stages.items()}
    scored: list[Any] = [trial | {"top1": search.score(trial)} for trial in search.trials] if search else []
    found["details"]["search"] = sorted(scored, key=lambda trial: trial["lr"])
    found["run"] = found["run"] | {
        "seconds": round(sum(run["seconds"] for run in runs.values()), 1),
        "launches": [{"stage": stage, **launch} for stage, run in runs.items() for launch in run["launches"]],
    }
    if machine.is_main and found["status"] == "done":
        model = method.whole_model(trained)
        save_transferred(model, restore_class_order(model, data), preprocessing(method.feed), folder)
        found["details"]["weights_sha256"] = file_hash(folder / WEIGHTS_FILE)
    return found
