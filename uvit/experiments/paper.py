"""The models and jobs behind each of the paper's tables and figures, at each budget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from uvit.experiments import headline, lab, studies
from uvit.experiments.configurations import segmentation, toy_training, transfer
from uvit.experiments.presets import SCALES, Shape
from uvit.experiments.selection import NAMES, PAIR, TOY_PAIR, Selection
from uvit.runs.comparison import Entry
from uvit.runs.job import External, Job, Kind
from uvit.system.errors import require, require_choice

PUBLIC_VIT = "google/vit-base-patch16-224"


def _toy_table(datasets: Sequence[str], shapes: Sequence[Shape], chosen: Selection) -> Iterator[Entry]:
    for dataset, shape, arch in product(chosen.datasets or datasets, shapes, TOY_PAIR):
        job = toy_training(chosen.budget, chosen.data(dataset), arch, shape)
        yield chosen.entry(arch, "x".join(map(str, shape)), job)


def _table2(chosen: Selection) -> Iterator[Entry]:
    return _toy_table(chosen.budget.table2, chosen.budget.toy_shapes, chosen)


def _table6(chosen: Selection) -> Iterator[Entry]:
    return _toy_table(chosen.budget.table6, chosen.budget.toy_shapes, chosen)


def _table3(chosen: Selection) -> Iterator[Entry]:
    budget = chosen.budget
    for masks in chosen.datasets or budget.mask_sets:
        scored = partial(segmentation, budget, masks, workspace=chosen.workspace)
        for scale, arch in chosen.pairs():
            yield chosen.entry(arch, scale, scored(chosen.job(arch, budget.attention_from, scale)))
        for arch in PAIR:
            yield Entry(f"Untrained {NAMES[arch]}", "baseline", scored(chosen.job(arch, budget.attention_from).model))
        yield Entry("All background", "baseline", scored("background"))
        yield Entry("Centred blob", "baseline", scored("blob"))
        if budget.name != "demo":
            yield Entry("Public ViT-B/16", "reference", scored(External(PUBLIC_VIT, PUBLIC_VIT)))


def _table4(chosen: Selection) -> Iterator[Entry]:
    budget = chosen.budget
    datasets = chosen.datasets or budget.transfer_to
    for method, dataset, (scale, arch) in product(budget.transfer, datasets, chosen.pairs()):
        job = transfer(budget, chosen.data(dataset), chosen.job(arch, budget.table5[0], scale), method)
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
                entry = seeded.entry(arch, scale, chosen.job(arch, dataset, scale))
                yield replace(entry, tuned_on=budget.table5[0] if budget.sweeps_table5 else "")


def _figure(kind: Kind, scale: str, chosen: Selection, rate_of: str | None = None) -> Iterator[Entry]:
    """A look inside a pair of Table 5. With `rate_of`, both train at that architecture's learning rate."""
    budget = chosen.budget
    datasets = chosen.datasets or [budget.attention_from if kind == "maps" else budget.table5[0]]
    for dataset, (size, arch) in product(datasets, chosen.pairs([scale])):
        parent = chosen.job(arch, dataset, size, lr=chosen.job(rate_of or arch, dataset, size).recipe.lr)
        yield chosen.entry(arch, size, Job(kind=kind, parent=parent, budget=budget.name))


def _spread(chosen: Selection) -> Iterator[Entry]:
    """The weights of every pair at one learning rate, its uViT's, since weights grow with the rate."""
    whole = replace(chosen, scales=chosen.scales or SCALES, seeds=chosen.seeds or chosen.budget.seeds)
    return _figure("histograms", "base", whole, rate_of="uvit")


def _layers(chosen: Selection) -> Iterator[Entry]:
    """On the first pair of Table 2."""
    budget = chosen.budget
    for entry in _toy_table(budget.table2[:1], budget.toy_shapes[:1], chosen):
        parent = entry.job
        job = Job(kind="layers", parent=parent, dataset=parent.dataset, folder=parent.folder, budget=budget.name)
        yield replace(entry, job=job)


EXPERIMENTS: dict[str, Callable[[Selection], Iterator[Entry]]] = {
    "table5": _table5,
    "table2": _table2,
    "table6": _table6,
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
    "headline": headline.headline,
    "branches": headline.branches,
    "schedules": headline.schedules,
    "toy_vit": headline.toy_vit,
    "stronger": lab.stronger,
    "block_search": lab.block_search,
    "leaderboard": lab.leaderboard,
    "block_times": lab.block_times,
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
