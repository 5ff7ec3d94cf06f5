"""Why does the paper's uViT-S lead its ViT-S by 13.5 points?

The questions, fixed before their runs. The lead is uViT's top-1 less ViT's; a seed moves it by about half a point.

1. Strong weight decay. Yes if some decay raises the small pair's lead by 2 points or more over a decay of 0.001,
   and the large pair's by less than half as much.
2. Its mechanism. Yes if, at that decay, the ViT's FFNs add less than half the accuracy that they add at 0.001.
3. What is decayed, the initialisation, MixUp, and the number of classes. Each matters if changing it moves the lead by
   2 points or more, in the same direction for the small and the base pair.
4. Faster early learning. Yes if under AdamW the base pair's lead at 200 epochs is under half its lead at 20.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from uvit.experiments.configurations import toy_training
from uvit.experiments.presets import SCALES
from uvit.experiments.selection import PAIR, Selection
from uvit.runs.comparison import Entry
from uvit.runs.job import Job
from uvit.runs.sweep import HOLDOUT

# The large recipe's optimiser, with the one learning rate at which all six laptop models train.
LARGE_OPTIMISER: dict[str, Any] = {"lr": 2e-3, "clip_norm": 1.0, "warmup_start": 0.0, "min_lr": 0.0}
# With 6, the product of learning rate, decay and steps is the paper's 84. Both small models break down well before it.
DECAYS = {"small": (0.001, 0.1, 0.3, 1.5, 6.0), "base": (0.001, 0.1, 0.3, 1.5), "large": (0.001, 0.1, 0.3, 1.5)}
PAPER_DECAY = 0.3
SUSPECTS: dict[str, dict[str, Any]] = {
    "Decay on matrices only": {"decay_all": False},
    "Initialisation by fan-in": {"init": "fan_in"},
    "MixUp or CutMix": {"mixup": 1.0, "cutmix": 1.0},
    "10 classes": {"dataset": "cifar10"},
}
ON_IMAGENET: dict[str, dict[str, Any]] = {"The paper's recipe": {}, "Decay 0.05": {"weight_decay": 0.05}}
# What the sweeps of the base pair chose at 20 epochs.
TUNED_RATES = {"AdamW": {"vit": 8e-3, "uvit": 2e-3}, "Muon": {"vit": 8e-3, "uvit": 4e-3}}
LENGTHS = (20, 60, 200)
TOY_SHAPES = {"vit": (6, 4, 76), "uvit": (6, 4, 128)}  # Table 2's first uViT, and the ViT of its size


def screened(chosen: Selection, method: str, scale: str, decay: float, **settings: Any) -> Iterator[Entry]:
    """A pair under the large recipe's optimiser, scored on the validation split."""
    for arch in PAIR:
        job = chosen.job(arch, scale=scale, weight_decay=decay, **LARGE_OPTIMISER, **settings)
        entry = chosen.entry(arch, scale, replace(job, holdout=HOLDOUT), method)
        yield (
            replace(entry, seeds=chosen.seeds or chosen.budget.seeds)
            if not settings and decay == PAPER_DECAY
            else entry
        )


def headline(chosen: Selection) -> Iterator[Entry]:
    if chosen.budget.name == "paper":
        for (method, settings), arch in product(ON_IMAGENET.items(), PAIR):
            yield chosen.entry(arch, "small", chosen.job(arch, scale="small", **settings), method)
    elif chosen.budget.name == "laptop":
        for scale in chosen.scales or SCALES:
            for decay in DECAYS[scale]:
                yield from screened(chosen, "Large recipe", scale, decay)
        for (suspect, settings), scale in product(SUSPECTS.items(), chosen.scales or SCALES[:2]):
            yield from screened(chosen, suspect, scale, PAPER_DECAY, **settings)


def branches(chosen: Selection) -> Iterator[Entry]:
    """A look inside the models of the decay sweep."""
    for entry in headline(chosen) if chosen.budget.name == "laptop" else ():
        if entry.method == "Large recipe":
            parent = entry.job
            job = Job(
                kind="branches", parent=parent, dataset=parent.dataset, folder=parent.folder, budget=parent.budget
            )
            yield replace(entry, job=job, seeds=(0,))


def schedules(chosen: Selection) -> Iterator[Entry]:
    """The base pair, trained for longer at the learning rates that suit 20 epochs."""
    for method, epochs, arch in product(TUNED_RATES, LENGTHS, PAIR) if chosen.budget.name == "laptop" else ():
        job = chosen.job(arch, epochs=epochs, optimizer=method.lower(), lr=TUNED_RATES[method][arch])
        yield chosen.entry(arch, "base", job, method)


def toy_vit(chosen: Selection) -> Iterator[Entry]:
    """The paper's toy tables have no ViT."""
    budget = chosen.budget
    for dataset in (chosen.datasets or budget.table2) if budget.name == "paper" else ():
        for method, arch in product(("AdamW", "Muon"), PAIR):
            job = toy_training(budget, chosen.data(dataset), arch, TOY_SHAPES[arch], optimizer=method.lower())
            yield chosen.entry(arch, "6x4x128", job, method)
