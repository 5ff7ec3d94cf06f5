"""What the three scripts can be asked for. Experiments ask in the same terms, so every job knows its command."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from uvit.data.catalogue import assumed_classes
from uvit.errors import require, require_choice
from uvit.jobs.kinds import External, Measure, Train, Transfer
from uvit.models.architectures import ARCHITECTURES
from uvit.models.spec import ModelSpec, match_parameters
from uvit.paper.budgets import BUDGETS, LAPTOP_REPEATS, default_budget, default_recipe, training_preset
from uvit.training.recipes import RECIPES, TRANSFER_RECIPES, Recipe, for_dataset

Scale = Literal["small", "base", "large"]


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Options:
    budget: Literal["demo", "laptop", "paper"] | None = None
    """A preset of sizes and schedules. Default: the one that the data set belongs to."""
    arch: str = "uvit"
    """uvit, xvit, vit, vit-gelu, uvit-after, or module:Block."""
    scale: Scale | None = None
    """One of the budget's three sizes; at the paper budget, those of Table 1."""
    dataset: str | None = None
    """A known data set, or the name of a folder in the data folder."""
    seed: int = 0

    def _command(self, script: str) -> tuple[str, ...]:
        words = [script]
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None:
                words += [f"--{each.name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
        return tuple(words)


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions(Options):
    epochs: int | None = None
    """Also stretches the warm-up and the decay."""
    batch_size: int | None = None
    """The global batch. The large and DeiT recipes scale their rate with it."""
    img_size: int | None = None

    def _rescheduled(self, recipe: Recipe) -> Recipe:
        recipe = recipe if self.epochs is None else recipe.with_epochs(self.epochs)
        return recipe if self.batch_size is None else recipe.with_batch_size(self.batch_size)


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(ScheduleOptions):
    depth: int | None = None
    """With --heads and --dim, and without --scale: a toy model."""
    heads: int | None = None
    dim: int | None = None
    patch_size: int | None = None
    mlp_ratio: float | None = None
    """The FFN's width over the model's. With --scale, the model is widened to keep its parameter count."""
    recipe: Literal["toy", "large", "deit", "demo"] | None = None
    lr: float | None = None
    """The peak rate."""
    warmup_steps: int | None = None
    schedule_epochs: float | None = None
    """The epoch at which the cosine ends, if not the last."""
    weight_decay: float | None = None
    dropout: float | None = None
    holdout: float | None = None
    """Hold this share of the training set out and score it, in place of the test set."""

    def job(self) -> Train:
        require(self.holdout is None or 0 < self.holdout < 1, f"holdout must be between 0 and 1, not {self.holdout}")
        budget = BUDGETS[self.budget or default_budget(self.dataset, self.recipe)]
        custom_shape = self.scale is None and any(size is not None for size in (self.depth, self.heads, self.dim))
        toy_asked = self.recipe == "toy" and self.budget is None
        dataset = self.dataset or (budget.table2 if custom_shape or toy_asked else budget.table5)[0]
        name = self.recipe or default_recipe(budget.name, dataset)
        toy = custom_shape or (self.scale is None and (budget.name, name) == ("paper", "toy"))
        scale = None if toy else self.scale or budget.control_scale
        recipe, img_size, patch_size = training_preset(budget.name, name, dataset, scale)
        changes = ("lr", "warmup_steps", "schedule_epochs", "weight_decay", "dropout")
        recipe = replace(self._rescheduled(recipe), **_given(**{each: getattr(self, each) for each in changes}))

        grid = _given(img_size=img_size, patch_size=patch_size)
        grid |= _given(img_size=self.img_size, patch_size=self.patch_size)
        shapes = budget.vit if self.arch in ("vit", "vit-gelu") else budget.uvit
        shape = shapes[scale] if scale else budget.toy_shapes[0]
        model = ModelSpec(self.arch, *shape, **grid, pre_logits=toy and name in ("toy", "demo"))
        sizes = _given(depth=self.depth, num_heads=self.heads, embed_dim=self.dim, mlp_ratio=self.mlp_ratio)
        model = replace(model, **sizes)
        if scale and self.dim is None and (self.mlp_ratio not in (None, 4) or self.arch not in ARCHITECTURES):
            model = match_parameters(model, ModelSpec("vit", *budget.vit[scale], **grid), assumed_classes(dataset))
        return Train(
            model=model,
            dataset=dataset,
            recipe=recipe,
            seed=self.seed,
            holdout=self.holdout,
            budget=budget.name,
            command=self._command("pretrain"),
        )


def _backbone(options: Options, budget: str, dataset: str, weights: str | None) -> Train | External:
    if weights:
        return External.at(weights)
    chosen: dict[str, Any] = {"budget": budget, "scale": options.scale or BUDGETS[budget].control_scale}
    return PretrainOptions(arch=options.arch, dataset=dataset, seed=options.seed, **chosen).job()


@dataclass(frozen=True, kw_only=True)
class TransferOptions(ScheduleOptions):
    method: Literal["probe", "finetune"] = "probe"
    weights: str | None = None
    """A run's folder, a weights file or a hub name, in place of the budget's pre-trained model."""
    recipe: Literal["toy"] | None = None
    """Use the toy recipe and its one rate: one reading of the paper's appendix B."""
    rates: tuple[float, ...] | None = None
    """The grid from which the rate is picked, on held-out training data."""

    def job(self) -> Transfer:
        budget = BUDGETS[self.budget or default_budget(self.dataset, None)]
        dataset = self.dataset or budget.transfer_to[0]
        if self.recipe:
            recipe, rates = RECIPES[self.recipe], self.rates or (RECIPES[self.recipe].lr,)
        else:
            repeats = LAPTOP_REPEATS.get(dataset, 1) if budget.name == "laptop" else 1
            recipe = TRANSFER_RECIPES[self.method].with_epochs(budget.transfer_epochs[self.method] * repeats)
            rates = self.rates or budget.transfer_rates[self.method]
        require(all(0 < rate < math.inf for rate in rates), f"rates must be positive, not {rates}")
        require(self.img_size is None or self.img_size > 0, f"img_size must be positive, not {self.img_size}")
        return Transfer(
            kind=self.method,
            parent=_backbone(self, budget.name, budget.table5[0], self.weights),
            dataset=dataset,
            recipe=self._rescheduled(for_dataset(recipe, dataset)),
            rates=tuple(sorted(set(rates))),
            img_size=self.img_size,
            seed=self.seed,
            budget=budget.name,
            command=self._command("transfer"),
        )


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(Options):
    dataset: str | None = None
    """imagenet_seg, voc or shapes."""
    weights: str | None = None
    """A run's folder, a weights file or a hub name, in place of the budget's pre-trained model."""
    baseline: Literal["background", "blob", "untrained"] | None = None
    """Score a map that has learnt nothing."""

    def job(self) -> Measure:
        require_choice("dataset", self.dataset or "shapes", ("imagenet_seg", "voc", "shapes"))
        require(not (self.weights and self.baseline), "Give --weights or --baseline, not both")
        budget = BUDGETS[self.budget or ("demo" if self.dataset in (None, "shapes") else "paper")]
        parent: Any = _backbone(self, budget.name, budget.attention_from, self.weights)
        if self.baseline:
            parent = parent.model if self.baseline == "untrained" else self.baseline
        dataset, command = self.dataset or budget.mask_sets[0], self._command("segment")
        return Measure(
            kind="masks", parent=parent, dataset=dataset, seed=self.seed, budget=budget.name, command=command
        )
