"""The block lab: the search for a stronger recipe for ViT and uViT, the search for a better block, and the
leaderboard. All are on CIFAR-100 at the laptop budget."""

import tomllib
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from uvit.experiments.presets import LAPTOP_RATES, SCALES
from uvit.experiments.selection import NAMES, OPTIMIZERS, PAIR, Selection
from uvit.runs.comparison import Entry
from uvit.runs.job import Job
from uvit.runs.sweep import HOLDOUT
from uvit.system.paths import SOURCES

DECAYS: dict[str, dict[str, Any]] = {
    "": {},
    **{f"; decay {decay}": {"weight_decay": decay, "decay_all": False} for decay in (0.1, 0.3)},
}
RECIPES: dict[str, dict[str, Any]] = {
    "The toy recipe": {},
    **{f"Q, K, V apart{name}": {"split_qkv": True} | decay for name, decay in DECAYS.items()},
    **{f"Q, K, V apart; fan-in{name}": {"split_qkv": True, "init": "fan_in"} | decay for name, decay in DECAYS.items()},
}
# Within half a point of the best for both models.
RECIPE = RECIPES["Q, K, V apart; decay 0.1"]
SWEEP_CENTRES = {"small": 8e-3, "base": 4e-3, "large": 2e-3}

# The variants of wide.py to try: their arguments, and the widths that match the ViT's three sizes.
VARIANTS = {
    "keys=0.5, values=2": (36, 72, 148),
    "keys=0.5, values=2, own=0": (36, 72, 148),
    "keys=0.5, values=1, gated=True": (40, 80, 164),
    "keys=0.25, values=2, gated=True": (32, 64, 128),
    "keys=0.375, values=1.375, window=3": (40, 84, 172),
    "keys=0.25, values=1.875, window=3": (36, 76, 156),
    "keys=0.375, values=1.375, window=3, gated=True": (36, 72, 148),
    "keys=0.25, values=1.875, window=3, gated=True": (32, 64, 132),
}
FINALISTS = ("keys=0.25, values=1.875, window=3", "keys=0.25, values=1.875, window=3, gated=True")
# All variants where uViT is the stronger rival. Then a few where ViT is, and where the stream is narrowest.
SEARCH = [
    *product(VARIANTS, ["AdamW"], ["base"]),
    *product(["keys=0.25, values=2, gated=True", *FINALISTS], ["Muon"], ["large"]),
    *product(FINALISTS, ["AdamW", "Muon"], ["small"]),
]


def entrants() -> dict[str, dict[str, Any]]:
    return tomllib.loads((SOURCES / "notebooks/blocks/entrants.toml").read_text(encoding="utf-8"))


def lab_job(chosen: Selection, arch: str, width: int | None, method: str, scale: str) -> Job:
    """`arch` is one of ours, or a class in notebooks/blocks."""
    own: dict[str, Any] = {"optimizer": method.lower(), "split_qkv": method == "Muon", "lr": SWEEP_CENTRES[scale]}
    arch = arch if arch in NAMES else f"notebooks.blocks.{arch}"
    return chosen.job(arch, scale=scale, embed_dim=width, **RECIPE | own)


def stronger(chosen: Selection) -> Iterator[Entry]:
    """The large pair under Muon, on the validation split, at the learning rates that suit the toy recipe."""
    for name, arch in product(RECIPES, PAIR) if chosen.budget.name == "laptop" else ():
        job = chosen.job(arch, scale="large", optimizer="muon", lr=LAPTOP_RATES[arch]["large"], **RECIPES[name])
        yield chosen.entry(arch, "large", replace(job, holdout=HOLDOUT), name)


def block_search(chosen: Selection) -> Iterator[Entry]:
    """One seed and one learning rate for each, on the validation split."""
    for variant, method, scale in SEARCH if chosen.budget.name == "laptop" else ():
        job = lab_job(chosen, f"wide:Block({variant})", VARIANTS[variant][SCALES.index(scale)], method, scale)
        yield Entry(variant, scale, replace(job, holdout=HOLDOUT), method=method)


def leaderboard(chosen: Selection) -> Iterator[Entry]:
    models: dict[str, Any] = {NAMES[arch]: {"block": arch, "widths": dict.fromkeys(SCALES)} for arch in PAIR}
    models |= entrants()
    scales = (chosen.scales or SCALES) if chosen.budget.name == "laptop" else ()
    for method, scale in product(OPTIMIZERS.values(), scales):
        centre = SWEEP_CENTRES[scale]
        for name, model in models.items():
            if scale in model["widths"]:
                job = lab_job(chosen, model["block"], model["widths"][scale], method, scale)
                yield Entry(
                    name, scale, job, chosen.seeds or chosen.budget.seeds, (centre / 2, centre, centre * 2), method
                )


def block_times(chosen: Selection) -> Iterator[Entry]:
    """One epoch of each entrant at the base scale. Run them one at a time, on one thread of an idle CPU."""
    for entry in leaderboard(replace(chosen, scales=("base",))):
        assert entry.job.recipe
        job = replace(entry.job, recipe=entry.job.recipe.with_epochs(1), holdout=HOLDOUT)
        yield Entry(entry.model, entry.group, job, method=entry.method)
