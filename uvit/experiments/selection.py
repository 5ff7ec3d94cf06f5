"""A chosen part of an experiment, and the comparison that most experiments are made of."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from uvit.data.masks import MASK_SETS
from uvit.experiments.configurations import Dataset, find_dataset, training
from uvit.experiments.presets import BUDGETS, SCALES, Budget
from uvit.experiments.tuning import axes_of, length_of
from uvit.models.matching import MEASURES, is_matched, match_size, reshaped
from uvit.runs.comparison import Entry
from uvit.runs.job import Job
from uvit.runs.overrides import Settings
from uvit.runs.workspace import Workspace
from uvit.system.errors import require, require_choice

NAMES = {"vit": "ViT", "uvit": "uViT", "xvit": "xViT"}
NAMES |= {"vit-gelu": "ViT, GELU on values", "uvit-after": "uViT, GELU after mixing"}
PAIR = "vit", "uvit"
TOY_PAIR = "xvit", "uvit"
OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
Archs = Sequence[str] | Mapping[str, str]  # the keys are the models' names in tables


def architecture(arch: str) -> tuple[str, dict[str, Any]]:
    """Its name in tables, and its settings. "vit-ffn2" is a ViT with an FFN ratio of 2."""
    if ratio := re.fullmatch(r"vit-ffn(\d+(\.\d+)?)", arch):
        return f"ViT, FFN ratio {ratio[1]}", {"arch": "vit", "mlp_ratio": float(ratio[1])}
    return NAMES.get(arch, arch), {"arch": arch}


def named(archs: Archs) -> dict[str, str]:
    """Each architecture by its name in tables. In a list, "Mine=my_module:Block" gives one a name."""
    if isinstance(archs, Mapping):
        return dict(archs)
    models: dict[str, str] = {}
    for word in archs:
        # The name is optional, and an = within the block's arguments does not end one.
        parts = re.fullmatch(r"(?:(.+?)=)??([\w.-]+(?::\w+(?:\(.*\))?)?)", word, re.DOTALL)
        arch = parts[2] if parts else word
        name = (parts and parts[1]) or architecture(arch)[0]
        require(models.setdefault(name, arch) == arch, f"Two models are named {name!r}")
    return models


@dataclass(frozen=True)
class Selection:
    """What is left out means the budget's own."""

    budget: Budget
    workspace: Workspace
    scales: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    archs: Archs = ()  # the models of `compare`, or more models for `controls`
    changes: Settings = field(default_factory=dict)  # to every training of a comparison; None changes nothing
    optimizers: tuple[str, ...] = ()  # `compare` has a section for each
    tune: tuple[str, ...] = ()  # what a comparison searches beside the learning rate, as `--tune` takes it
    trials: int | None = None  # for each model of a comparison
    match: str = "parameters"  # or "flops"

    def data(self, dataset: str) -> Dataset:
        return find_dataset(dataset, self.workspace)

    def job(
        self, arch: str, dataset: str | None = None, scale: str | None = None, budget: str = "", **settings: Any
    ) -> Any:
        """The training of one model; by default on the first data set of Table 5, at the size of the controls."""
        preset = BUDGETS[budget] if budget else self.budget
        return training(preset, self.data(dataset or preset.table5[0]), arch, scale or preset.control_scale, **settings)

    def content(self, dataset: str) -> str:
        """Whether a data set holds "images" or "text"."""
        return "text" if dataset not in MASK_SETS and self.data(dataset).is_text else "images"

    def changed(self, settings: Settings) -> Settings:
        return settings | {name: value for name, value in self.changes.items() if value is not None}

    def entry(self, arch: str, group: str, job: Job, method: str = "") -> Entry:
        return Entry(NAMES[arch], group, job, self.seeds or (0,), method=method)

    def pairs(self, scales: Sequence[str] = SCALES) -> Iterator[tuple[str, str]]:
        return product(self.scales or scales, PAIR)

    def comparison(
        self, archs: Archs, method: str = "", *, dataset: str, scale: str, **settings: Any
    ) -> Iterator[Entry]:
        """Each of `archs` at the size of the first, and with the same search."""
        require_choice("match", self.match, MEASURES)
        data, measure = self.data(dataset), MEASURES[self.match]
        settings = self.changed(settings)
        # These two apply once each model has its own width, so that a copy of a block stays as wide as that block.
        depth, heads = (settings.pop(name, None) for name in ("depth", "num_heads"))
        jobs = {}
        for name, arch in named(archs).items():
            job = self.job(dataset=dataset, scale=scale, **settings | architecture(arch)[1])
            jobs[name] = replace(job, model=reshaped(job.model, depth, heads, data.classes))
        first = next(iter(jobs.values()))
        # Text models have QK-norm, which bears a higher rate.
        centre = 2 * first.recipe.lr if data.is_text else self.budget.sweep_centre or first.recipe.lr
        axes = axes_of(self.tune, (centre / 2, centre, centre * 2), first.recipe)
        for axis in axes:
            require(
                not data.is_text or hasattr(first.recipe, axis.name), f"{data.name} is text, and has no {axis.name}"
            )
            is_fixed = self.changes.get(axis.name) is not None
            require(
                not is_fixed, f"{axis.name} is searched, so it cannot also be set. Give its values to tune instead."
            )
        shared: dict[str, Any] = {"also_tuned": tuple(axes[1:]), "trials": length_of(axes, self.trials)}
        shared |= {"matched": self.match, "changes": tuple(each for each in settings.items() if each[1] is not None)}
        for name, job in jobs.items():
            if not is_matched(job.model, first.model, data.classes, measure):
                job = replace(job, model=match_size(job.model, first.model, data.classes, measure=measure))
            yield Entry(name, scale, job, self.seeds or self.budget.seeds, axes[0].values, method, **shared)
