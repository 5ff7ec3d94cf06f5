"""Training a model from scratch, and what is measured of it after each epoch."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from uvit.analysis.attention import largest_logit
from uvit.analysis.rank import head_moments, rank_of_spectrum, spectrum_from_moments
from uvit.data.feed import Feed
from uvit.data.splits import Data
from uvit.data.text import Text
from uvit.models.spec import count_macs, count_parameters, trial
from uvit.models.weights import WEIGHTS_FILE, save_model
from uvit.runs.job import Job
from uvit.system.resources import require_memory
from uvit.system.storage import file_hash
from uvit.training.checkpoints import Checkpoints
from uvit.training.loop import train
from uvit.training.machine import Machine
from uvit.training.step import Trainer
from uvit.training.tasks import Characters, Images

LOGIT_EXAMPLES = 32  # the first of the evaluation set
SAMPLE_CHARACTERS = 300


def _require_causal(spec: Any, model: Any, machine: Machine) -> None:
    if spec.source:
        machine.use_tf32(False)  # its rounding could pass for a leak
        model.require_causal()
        machine.use_tf32(True)


def prepare(job: Job, data: Data | Text, machine: Machine) -> Trainer:
    spec, recipe = job.model, job.recipe
    classes = len(data.classes)
    assert spec and recipe
    if spec.depth * spec.embed_dim**2 * spec.mlp_ratio > 1e7:
        copies = 4 if machine.device.type == "cpu" else 1  # gradients and moments lie on the device
        require_memory(4 * copies * count_parameters(spec, classes), f"The model {spec.shape}", "Choose a smaller one.")
    if spec.source and not trial(spec, classes).has_dropout and recipe.dropout:
        machine.say(
            f"{spec.arch} has no dropout, while the recipe gives other blocks {recipe.dropout:g}. "
            "Take `proj_drop` in its __init__, and apply nn.Dropout(proj_drop) to what it adds to its input."
        )
    set_seed(job.seed)
    model = spec.build(classes, recipe.dropout, drop_path_rate=recipe.drop_path)
    if isinstance(data, Text):
        _require_causal(spec, model, machine)
        return Trainer(model, Characters(data, recipe, spec.tokens, machine.device), recipe, job.seed, machine)
    statistics = (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD) if recipe.normalisation == "imagenet" else None
    feed = Feed(data, recipe.augmentation, spec.img_size or 0, statistics, machine.device, machine.workers)
    return Trainer(model, Images(feed, recipe, spec.tokens), recipe, job.seed, machine)


def _score(trainer: Trainer, exact: bool = False) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """The metrics, with the ranks before and after an image model's head; and the singular values behind those."""
    with head_moments(trainer.model) as sums:
        metrics = trainer.evaluate(exact)
        spectra = {}
    for name, summed in sums.items():
        if (summed := trainer.machine.sum(summed)).isfinite().all():
            for label, center in ((name, False), (f"{name}_centred", True)):
                spectrum = spectrum_from_moments(summed, center)
                metrics[f"rank_{label}"] = float(rank_of_spectrum(spectrum))
                spectra[label] = [float(f"{value:.6g}") for value in spectrum]
    return metrics, spectra


def fit(name: str, trainer: Trainer, checkpoints: Checkpoints) -> dict[str, Any]:
    """Train to the end and score the last epoch. Returns those parts of a record."""
    warmup = trainer.recipe.warmup_length(trainer.steps_per_epoch)
    if warmup >= trainer.total_steps:
        trainer.machine.say(f"The warm-up of {warmup} steps that was asked for outlasts this run.")
    watched, _ = next(trainer.task.evaluation(LOGIT_EXAMPLES))

    def after_an_epoch() -> dict[str, Any]:
        metrics = _score(trainer)[0]
        ranks: dict[str, float] = {key: metrics[key] for key in ("rank_pre_head", "rank_post_head") if key in metrics}
        logit = largest_logit(trainer.model, watched)
        return {"top1": metrics["top1"], "eval_loss": metrics["loss"], **ranks, "max_attention_logit": logit}

    progress = train(name, trainer, checkpoints, after_an_epoch)
    metrics, spectra = ({}, {}) if progress.diverged else _score(trainer, exact=True)
    run = {
        "seconds": round(progress.seconds, 1),
        "precision": trainer.precision,
        "batch_size": trainer.batch_size,
        "micro_batch": len(trainer.parts[0]),
        "accumulation": len(trainer.parts),
        "launches": progress.launches,
    }
    details = {"steps": progress.step, "parameters": sum(map(torch.numel, trainer.parameters)), "spectra": spectra}
    status = "diverged" if progress.diverged else "done"
    return {"status": status, "metrics": metrics, "history": progress.history, "details": details, "run": run}


def classifiers(model: Any) -> tuple[Any, ...]:
    found = model.get_classifier()
    return found if isinstance(found, tuple) else (found,)  # a distilled ViT has two


def restore_class_order(model: Any, data: Data) -> list[str]:
    """Number the model's classes as the data's files do, for saving. Returns their names in that order."""
    stored = torch.tensor(data.class_order).argsort()
    for classifier in classifiers(model):
        for parameter in classifier.parameters():
            parameter.data = parameter.data[stored]
    return [data.classes[index] for index in stored]


def preprocessing(feed: Feed) -> dict[str, Any]:
    mean, std = feed.statistics
    return {"mean": mean, "std": std, "crop_pct": feed.settings.crop_pct, "interpolation": feed.settings.interpolation}


def pretrain(job: Job, data: Data | Text, machine: Machine, checkpoints: Checkpoints, folder: Path) -> dict[str, Any]:
    trainer: Any = prepare(job, data, machine)
    found = fit(job.id, trainer, checkpoints)
    model = trainer.model
    found["details"]["parameters"] = count_parameters(job.model, len(data.classes))
    found["details"]["flops"] = 2 * count_macs(job.model, len(data.classes))  # of one example's forward pass
    if isinstance(data, Text) and found["status"] == "done":
        _require_causal(job.model, model, machine)  # again, since a gate that started at zero may have opened
    if not (job.model and machine.is_main and found["status"] == "done"):
        return found
    if isinstance(data, Text):
        sample = model.sample(data.train[:1].tolist(), SAMPLE_CHARACTERS)
        found["details"]["sample"] = "".join(data.classes[code] for code in sample)
        save_model(model, job.model, data.classes, {}, folder)
    else:
        classes = restore_class_order(model, data)
        save_model(model, job.model, classes, preprocessing(trainer.task.feed), folder)
    found["details"]["weights_sha256"] = file_hash(folder / WEIGHTS_FILE)
    return found
