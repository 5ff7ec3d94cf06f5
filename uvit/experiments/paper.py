"""The models and jobs behind each of the paper's tables and figures, at each budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from uvit.experiments import studies
from uvit.experiments.options import SegmentOptions, TransferOptions
from uvit.experiments.presets import SCALES
from uvit.experiments.selection import NAMES, PAIR, TOY_PAIR, Selection
from uvit.runs.comparison import Entry
from uvit.runs.job import Job, Kind
from uvit.system.errors import require, require_choice

PUBLIC_VIT = "google/vit-base-patch16-224"


def _toy_table(table: str, chosen: Selection) -> Iterator[Entry]:
    budget = chosen.budget
    for dataset in chosen.datasets or getattr(budget, table):
        recipe = "toy" if budget.table2_recipe == "toy" and dataset not in budget.table2 + budget.table6 else None
        for (depth, heads, dim), arch in product(budget.toy_shapes, TOY_PAIR):
            job = chosen.job(arch=arch, depth=depth, heads=heads, dim=dim, dataset=dataset, recipe=recipe)
            yield chosen.entry(arch, job.model.shape, job)


def _table3(chosen: Selection) -> Iterator[Entry]:
    for dataset in chosen.datasets or chosen.budget.mask_sets:
        scored = partial(chosen.job, SegmentOptions, dataset=dataset)
        for scale, arch in chosen.pairs():
            yield chosen.entry(arch, scale, scored(arch=arch, scale=scale))
        for arch in PAIR:
            yield Entry(f"Untrained {NAMES[arch]}", "baseline", scored(arch=arch, baseline="untrained"))
        yield Entry("All background", "baseline", scored(baseline="background"))
        yield Entry("Centred blob", "baseline", scored(baseline="blob"))
        if chosen.budget.name != "demo":
            yield Entry("Public ViT-B/16", "reference", scored(weights=PUBLIC_VIT))


def _table4(chosen: Selection) -> Iterator[Entry]:
    datasets = chosen.datasets or chosen.budget.transfer_to
    for method, dataset, (scale, arch) in product(("probe", "finetune"), datasets, chosen.pairs()):
        job = chosen.job(TransferOptions, arch=arch, scale=scale, dataset=dataset, method=method)
        yield chosen.entry(arch, scale, job, method)


def _table5(chosen: Selection) -> Iterator[Entry]:
    """The paper gives both models of a pair one learning rate. At the laptop budget each gets its own."""
    budget = chosen.budget
    for dataset, scale in product(chosen.datasets or budget.table5, chosen.scales or SCALES):
        seeded = replace(chosen, seeds=chosen.seeds or (budget.seeds if dataset == budget.table5[0] else (0,)))
        if budget.sweeps_table5 and dataset not in budget.table5[1:]:
            yield from seeded.comparison(PAIR, dataset=dataset, scale=scale)
        else:
            for arch in PAIR:
                entry = seeded.entry(arch, scale, chosen.job(arch=arch, scale=scale, dataset=dataset))
                yield replace(entry, tuned_on=budget.table5[0] if budget.sweeps_table5 else "")


def _figure(kind: Kind, scale: str, chosen: Selection, rate_of: str | None = None) -> Iterator[Entry]:
    """A look inside a pair of Table 5. With `rate_of`, both train at that architecture's learning rate."""
    budget = chosen.budget
    datasets = chosen.datasets or [budget.attention_from if kind == "maps" else budget.table5[0]]
    for dataset, (size, arch) in product(datasets, chosen.pairs([scale])):
        trained = partial(chosen.job, scale=size, dataset=dataset)
        parent = trained(arch=arch, lr=trained(arch=rate_of).recipe.lr if rate_of else None)
        yield chosen.entry(arch, size, Job(kind=kind, parent=parent, budget=budget.name))


def _spread(chosen: Selection) -> Iterator[Entry]:
    """The weights of every pair at one learning rate, its uViT's, since weights grow with the rate."""
    whole = replace(chosen, scales=chosen.scales or SCALES, seeds=chosen.seeds or chosen.budget.seeds)
    return _figure("histograms", "base", whole, rate_of="uvit")


def _layers(chosen: Selection) -> Iterator[Entry]:
    """On the first pair of Table 2."""
    first = replace(chosen.budget, toy_shapes=chosen.budget.toy_shapes[:1])
    for entry in _toy_table("table2", replace(chosen, budget=first, datasets=chosen.datasets or first.table2[:1])):
        data = entry.job.dataset, entry.job.folder
        job = Job(kind="layers", parent=entry.job, dataset=data[0], folder=data[1], budget=first.name)
        yield replace(entry, job=job)


EXPERIMENTS: dict[str, Callable[[Selection], Iterator[Entry]]] = {
    "table5": _table5,
    "table2": partial(_toy_table, "table2"),
    "table6": partial(_toy_table, "table6"),
    "table3": _table3,
    "table4": _table4,
    "figure2": partial(_figure, "maps", "base"),
    "figure3": partial(_figure, "histograms", "base"),
    "figure4": partial(_figure, "maps", "base"),
    "figure5": partial(_figure, "histograms", "small"),
    "figure6": partial(_figure, "histograms", "large"),
    "spread": _spread,
    "layers": _layers,
    "readings": studies.readings,
    "rates": studies.rates,
    "controls": studies.controls,
    "muon": studies.muon,
    "qk_norm": studies.qk_norm,
    "nanogpt": studies.nanogpt,
    "text": studies.text,
}
ON_TEXT = ("nanogpt", "text")
ON_ANY_DATA = ("compare", "rates", "controls", "muon", "qk_norm")


def entries(experiment: str, chosen: Selection) -> list[Entry]:
    require_choice("The experiment", experiment, (*EXPERIMENTS, "compare"))
    if experiment not in ON_ANY_DATA:
        wanted = "text" if experiment in ON_TEXT else "images"
        for dataset in chosen.datasets:
            require(chosen.content(dataset) == wanted, f"{experiment} needs {wanted}, and found none in {dataset}")
    return list(EXPERIMENTS.get(experiment, studies.compare)(chosen))
