"""The jobs behind each table and figure, at each budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from uvit.data.catalogue import BUNDLED, CATALOGUE, assumed_classes
from uvit.errors import require_choice
from uvit.jobs.kinds import Job, Measure, Train
from uvit.jobs.records import Results
from uvit.models.spec import match_parameters
from uvit.paper.budgets import BUDGETS, SCALES, Budget
from uvit.paper.options import PretrainOptions, SegmentOptions, TransferOptions

PUBLIC_VIT = "google/vit-base-patch16-224"
NAMES = {"vit": "ViT", "uvit": "uViT", "xvit": "xViT"}
PAIR, TOY_PAIR = ("vit", "uvit"), ("xvit", "uvit")
FFN_RATIOS = (2.0, 1.0, 0.5)
HOLDOUT = 0.1


@dataclass(frozen=True)
class Entry:
    """One job, and its place in a table. The models of one `group` and `method` are compared with each other."""

    model: str
    group: str
    job: Job
    method: str = ""


@dataclass(frozen=True)
class Selection:
    """A part of an experiment. What is left out means the budget's own."""

    budget: Budget
    results: Results
    scales: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    variants: tuple[str, ...] = ()

    def options(self, **given: Any) -> dict[str, Any]:
        return {"budget": self.budget.name, **given}

    def train(self, **given: Any) -> Train:
        return PretrainOptions(**self.options(**given)).job()

    def over(self, datasets: tuple[str, ...], seeds: tuple[int, ...] = (0,)) -> Iterator[tuple[str, int]]:
        return product(self.datasets or datasets, self.seeds or seeds)

    def pairs(self, scales: tuple[str, ...] = SCALES) -> Iterator[tuple[str, str]]:
        return product(self.scales or scales, PAIR)


def _toy_table(table: str, chosen: Selection) -> Iterator[Entry]:
    for dataset, seed in chosen.over(getattr(chosen.budget, table)):
        for (depth, heads, dim), arch in product(chosen.budget.toy_shapes, TOY_PAIR):
            recipe = "toy" if chosen.budget.name == "paper" and dataset not in CATALOGUE else None
            job = chosen.train(arch=arch, depth=depth, heads=heads, dim=dim, dataset=dataset, seed=seed, recipe=recipe)
            yield Entry(NAMES[arch], job.model.shape, job)


def _table5(chosen: Selection) -> Iterator[Entry]:
    budget = chosen.budget
    for dataset in chosen.datasets or budget.table5:
        seeds = chosen.seeds or (budget.seeds if dataset == budget.table5[0] else (0,))
        for seed, (scale, arch) in product(seeds, chosen.pairs()):
            yield Entry(NAMES[arch], scale, chosen.train(arch=arch, scale=scale, dataset=dataset, seed=seed))


def _table4(chosen: Selection) -> Iterator[Entry]:
    for method, (dataset, seed) in product(("probe", "finetune"), chosen.over(chosen.budget.transfer_to)):
        for scale, arch in chosen.pairs():
            options = chosen.options(arch=arch, scale=scale, dataset=dataset, seed=seed, method=method)
            yield Entry(NAMES[arch], scale, TransferOptions(**options).job(), method)


def _table3(chosen: Selection) -> Iterator[Entry]:
    def scored(**given: Any) -> Measure:
        return SegmentOptions(**chosen.options(**given)).job()

    for dataset in chosen.datasets or chosen.budget.mask_sets:
        for seed, (scale, arch) in product(chosen.seeds or (0,), chosen.pairs()):
            yield Entry(NAMES[arch], scale, scored(arch=arch, scale=scale, dataset=dataset, seed=seed))
        for arch in PAIR:
            yield Entry(
                f"Untrained {NAMES[arch]}", "baseline", scored(arch=arch, dataset=dataset, baseline="untrained")
            )
        yield Entry("All background", "baseline", scored(dataset=dataset, baseline="background"))
        yield Entry("Centred blob", "baseline", scored(dataset=dataset, baseline="blob"))
        if chosen.budget.name != "demo":
            yield Entry("Public ViT-B/16", "reference", scored(dataset=dataset, weights=PUBLIC_VIT))


def _figure(kind: Any, default_scale: str, chosen: Selection) -> Iterator[Entry]:
    budget = chosen.budget
    for dataset, seed in chosen.over((budget.attention_from if kind == "maps" else budget.table5[0],)):
        for scale, arch in chosen.pairs((default_scale,)):
            parent = chosen.train(arch=arch, scale=scale, dataset=dataset, seed=seed)
            yield Entry(NAMES[arch], scale, Measure(kind=kind, parent=parent, seed=seed, budget=budget.name))


def _layers(chosen: Selection) -> Iterator[Entry]:
    """On the first pair of Table 2."""
    for entry in _toy_table("table2", replace(chosen, datasets=chosen.datasets or chosen.budget.table2[:1])):
        job = entry.job
        if isinstance(job, Train) and entry.group == "x".join(map(str, chosen.budget.toy_shapes[0])):
            looked = Measure(kind="layers", parent=job, dataset=job.dataset, seed=job.seed, budget=job.budget)
            yield replace(entry, job=looked)


def _rates(chosen: Selection, largest: bool = False) -> Iterator[Entry]:
    budget = chosen.budget
    scale, rates = ("large", budget.low_rates) if largest else (budget.control_scale, budget.search_rates)
    for dataset, rate, arch in product(chosen.datasets or budget.table5[:1], rates, PAIR):
        job = chosen.train(arch=arch, scale=scale, dataset=dataset, lr=rate, holdout=HOLDOUT)
        yield Entry(NAMES[arch], f"{rate:g}", job)


def best_rates(chosen: Selection) -> dict[str, float]:
    """Each model's best rate on held-out data, once the whole grid is recorded. A diverged run scores zero."""
    scores: dict[str, dict[float, float]] = {}
    for entry in _rates(chosen):
        if not (records := chosen.results.records(entry.job)):
            return {}
        scores.setdefault(entry.model, {})[float(entry.group)] = records[0].metrics.get("top1", 0.0)
    return {model: max(rates, key=rates.__getitem__) for model, rates in scores.items()}


def _controls(chosen: Selection) -> Iterator[Entry]:
    """A variant's baseline is the "ViT" of its group."""
    budget = chosen.budget
    for dataset, seed in chosen.over(budget.table5[:1], budget.seeds):
        train = partial(chosen.train, scale=budget.control_scale, dataset=dataset, seed=seed)
        vit, uvit = train(arch="vit"), train(arch="uvit")
        wide = match_parameters(replace(uvit.model, arch="vit"), vit.model, assumed_classes(dataset), solve="depth")
        variants = {
            "ViT": vit,
            "uViT": uvit,
            "xViT": train(arch="xvit"),
            "Wide, shallow ViT": train(arch="vit", depth=wide.depth, heads=wide.num_heads, dim=wide.embed_dim),
            **{f"ViT, FFN ratio {ratio:g}": train(arch="vit", mlp_ratio=ratio) for ratio in FFN_RATIOS},
            "ViT, GELU on values": train(arch="vit-gelu"),
            "uViT, GELU after mixing": train(arch="uvit-after"),
            **{variant: train(arch=variant) for variant in chosen.variants},
        }
        yield from (Entry(model, "shared rate", job) for model, job in variants.items())
        best = best_rates(replace(chosen, datasets=(dataset,)))
        for arch in PAIR:
            if best:
                yield Entry(NAMES[arch], "best rates", train(arch=arch, lr=best[NAMES[arch]]))
            if budget.name == "paper":
                yield Entry(NAMES[arch], "DeiT recipe", train(arch=arch, recipe="deit"))


EXPERIMENTS: dict[str, Callable[[Selection], Iterator[Entry]]] = {
    "rates": _rates,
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
    "controls": _controls,
    "low_rates": partial(_rates, largest=True),
    "layers": _layers,
}


def entries(experiment: str, chosen: Selection) -> list[Entry]:
    require_choice("The experiment", experiment, EXPERIMENTS)
    return list(EXPERIMENTS[experiment](chosen))


def jobs(experiments: tuple[str, ...], chosen: Selection) -> list[Job]:
    """The distinct jobs of some experiments, or of all, in order. The controls list more once their rates are known."""
    return list(dict.fromkeys(entry.job for name in experiments or EXPERIMENTS for entry in entries(name, chosen)))


def is_published(job: Job, results: Results) -> bool:
    """Whether `job` belongs to a laptop or paper experiment, seed apart, so that its record is one to commit."""
    if {job.dataset, (job.training or job).dataset} & BUNDLED.keys():
        return False
    return any(job in jobs((), Selection(BUDGETS[name], results, seeds=(job.seed,))) for name in ("laptop", "paper"))
