"""A chosen part of an experiment, and the comparison that most experiments are made of."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from uvit.data.catalogue import locate
from uvit.data.masks import MASK_SETS
from uvit.experiments.options import PretrainOptions
from uvit.experiments.presets import SCALES, Budget
from uvit.models.matching import is_matched, match_size
from uvit.runs.comparison import Entry
from uvit.runs.job import Job
from uvit.runs.workspace import Workspace

NAMES = {"vit": "ViT", "uvit": "uViT", "xvit": "xViT"}
NAMES |= {"vit-gelu": "ViT, GELU on values", "uvit-after": "uViT, GELU after mixing"}
PAIR = "vit", "uvit"
TOY_PAIR = "xvit", "uvit"


def architecture(arch: str) -> tuple[str, dict[str, Any]]:
    """Its name in tables, and its flags. "vit-ffn2" is a ViT with an FFN ratio of 2."""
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
    changes: dict[str, Any] = field(default_factory=dict)  # to every training of a comparison

    def job(self, options: Any = PretrainOptions, **flags: Any) -> Any:
        return options(**{"budget": self.budget.name, **flags}).job(self.workspace)

    def content(self, dataset: str) -> str:
        """Whether a data set holds "images" or "text"."""
        is_text = dataset not in MASK_SETS and self.workspace.describe(*locate(dataset, self.workspace.data_dir))[1]
        return "text" if is_text else "images"

    def entry(self, arch: str, group: str, job: Job, method: str = "") -> Entry:
        return Entry(NAMES[arch], group, job, self.seeds or (0,), method=method)

    def pairs(self, scales: Sequence[str] = SCALES) -> Iterator[tuple[str, str]]:
        return product(self.scales or scales, PAIR)

    def comparison(self, archs: Sequence[str], method: str = "", **flags: Any) -> Iterator[Entry]:
        """Each of `archs` with the parameters of the first, and the same sweep."""
        flags |= self.changes
        first = self.job(**architecture(archs[0])[1], **flags)
        classes, is_text = self.workspace.describe(first.dataset, first.folder)
        # Text models have QK-norm, which bears a higher rate.
        centre = 2 * first.recipe.lr if is_text else self.budget.sweep_centre or first.recipe.lr
        for name, own in map(architecture, dict.fromkeys(archs)):
            job = self.job(**own, **flags)
            if not is_matched(job.model, first.model, classes):
                solved = match_size(job.model, first.model, classes)
                job = self.job(**own, **flags, dim=solved.embed_dim, heads=solved.num_heads)
            rates = centre / 2, centre, centre * 2
            yield Entry(name, flags["scale"], job, self.seeds or self.budget.seeds, rates, method)
