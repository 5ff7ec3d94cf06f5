"""A chosen part of an experiment, and the comparison that most experiments are made of."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from uvit.data.masks import MASK_SETS
from uvit.experiments.configurations import Dataset, find_dataset, training
from uvit.experiments.overrides import Settings
from uvit.experiments.presets import BUDGETS, SCALES, Budget
from uvit.models.matching import is_matched, match_size
from uvit.runs.comparison import Entry
from uvit.runs.job import Job
from uvit.runs.workspace import Workspace

NAMES = {"vit": "ViT", "uvit": "uViT", "xvit": "xViT"}
NAMES |= {"vit-gelu": "ViT, GELU on values", "uvit-after": "uViT, GELU after mixing"}
PAIR = "vit", "uvit"
TOY_PAIR = "xvit", "uvit"


def architecture(arch: str) -> tuple[str, dict[str, Any]]:
    """Its name in tables, and its settings. "vit-ffn2" is a ViT with an FFN ratio of 2."""
    if ratio := re.fullmatch(r"vit-ffn(\d+(\.\d+)?)", arch):
        return f"ViT, FFN ratio {ratio[1]}", {"arch": "vit", "mlp_ratio": float(ratio[1])}
    return NAMES.get(arch, arch), {"arch": arch}


@dataclass(frozen=True)
class Selection:
    """What is left out means the budget's own."""

    budget: Budget
    workspace: Workspace
    scales: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    archs: tuple[str, ...] = ()  # the models of `compare`, or more models for `controls`
    changes: Settings = field(default_factory=dict)  # to every training of a comparison; None and False change nothing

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
        given = {name: value for name, value in self.changes.items() if value is not None and value is not False}
        return settings | given

    def entry(self, arch: str, group: str, job: Job, method: str = "") -> Entry:
        return Entry(NAMES[arch], group, job, self.seeds or (0,), method=method)

    def pairs(self, scales: Sequence[str] = SCALES) -> Iterator[tuple[str, str]]:
        return product(self.scales or scales, PAIR)

    def comparison(
        self, archs: Sequence[str], method: str = "", *, dataset: str, scale: str, **settings: Any
    ) -> Iterator[Entry]:
        """Each of `archs` with the parameters of the first, and the same sweep."""
        data = self.data(dataset)
        models = dict(map(architecture, archs))
        jobs = [self.job(dataset=dataset, scale=scale, **self.changed(settings) | own) for own in models.values()]
        first = jobs[0]
        # Text models have QK-norm, which bears a higher rate.
        centre = 2 * first.recipe.lr if data.is_text else self.budget.sweep_centre or first.recipe.lr
        for name, job in zip(models, jobs, strict=True):
            if not is_matched(job.model, first.model, data.classes):
                job = replace(job, model=match_size(job.model, first.model, data.classes))
            yield Entry(name, scale, job, self.seeds or self.budget.seeds, (centre / 2, centre, centre * 2), method)
