"""What can be asked for, and the job that it comes to. Scripts, commands and experiments all ask in these terms."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from uvit.data.catalogue import locate
from uvit.experiments import presets
from uvit.experiments.presets import BUDGET_OF, BUDGETS, Budget
from uvit.models.architectures import ARCHITECTURES
from uvit.models.matching import match_size
from uvit.models.spec import ModelSpec
from uvit.runs.job import External, Job
from uvit.runs.sweep import HOLDOUT
from uvit.runs.workspace import Workspace
from uvit.system.errors import require, require_choice
from uvit.training.recipes import Recipe

Scale = Literal["small", "base", "large"]
BudgetName = Literal["demo", "laptop", "paper"]


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Options:
    budget: BudgetName | None = None
    """A preset of sizes and schedules. Default: the one that the data set belongs to."""
    arch: str = "uvit"
    """uvit, xvit, vit, vit-gelu, uvit-after, or module:Block."""
    scale: Scale | None = None
    """One of the budget's three sizes; at the paper budget, those of Table 1."""
    dataset: str | None = None
    """A known data set, or a folder of your own: its name in the data folder, or its path."""
    seed: int = 0

    def _located(self, workspace: Workspace) -> tuple[str | None, Path | None]:
        name, folder = locate(self.dataset, workspace.data_dir) if self.dataset else (None, None)
        return name, None if folder == workspace.data_dir else folder

    def _job(self, budget: Budget, **settings: Any) -> Job:
        flags = {each.name: getattr(self, each.name) for each in fields(self)}
        return Job(seed=self.seed, budget=budget.name, flags=flags, **settings)

    def _backbone(self, budget: Budget, dataset: str, weights: str | None, workspace: Workspace) -> Job | External:
        if weights:
            return External.at(weights, self.arch)
        chosen: dict[str, Any] = {"budget": budget.name, "scale": self.scale or budget.control_scale}
        return PretrainOptions(arch=self.arch, dataset=dataset, seed=self.seed, **chosen).job(workspace)


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions(Options):
    epochs: int | None = None
    """Also stretches the warm-up and the decay."""
    batch_size: int | None = None
    """The global batch. The large and DeiT recipes scale their learning rate with it."""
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
    qk_norm: bool = False
    """Normalise queries and keys. Text models do, unless --no-qk-norm."""
    no_qk_norm: bool = False
    init: Literal["fan_in"] | None = None
    """Start the blocks' weights at a std of 1/sqrt(fan_in), in place of 0.02."""
    recipe: Literal["toy", "large", "deit", "demo"] | None = None
    optimizer: Literal["adamw", "muon"] | None = None
    lr: float | None = None
    """The peak learning rate."""
    warmup_epochs: float | None = None
    warmup_steps: int | None = None
    """Takes the place of --warmup-epochs."""
    schedule_epochs: float | None = None
    """The epoch at which the cosine ends, if not the last."""
    weight_decay: float | None = None
    dropout: float | None = None
    holdout: float | None = None
    """Hold this share of the training set out and score it, in place of the test set."""

    def job(self, workspace: Workspace) -> Job:
        dataset, folder = self._located(workspace)
        budget = self._budget(dataset)
        has_own_shape = self.scale is None and bool(_given(depth=self.depth, heads=self.heads, dim=self.dim))
        if dataset is None:
            asks_for_a_toy = has_own_shape or (self.recipe == "toy" and self.budget is None)
            dataset = budget.table2[0] if asks_for_a_toy else budget.table5[0]
        classes, is_text = workspace.describe(dataset, folder)
        name = self._preset_name(budget, dataset, is_text)
        is_toy = not is_text and (has_own_shape or (self.scale is None and (budget.name, name) == ("paper", "toy")))
        scale = None if is_toy else self.scale or budget.control_scale

        preset = presets.lookup(name, dataset, self._family, scale)
        recipe = self._rescheduled(preset.recipe)
        if self.warmup_epochs is not None:
            recipe = replace(recipe, warmup_epochs=self.warmup_epochs, warmup_steps=None)
        recipe = replace(
            recipe,
            **_given(lr=self.lr, warmup_steps=self.warmup_steps, schedule_epochs=self.schedule_epochs),
            **_given(weight_decay=self.weight_decay, dropout=self.dropout),
            optimizer="muon" if self.optimizer == "muon" else None,
        )
        model = self._model(budget, preset, scale, classes, tanh_head=is_toy and name not in ("large", "deit"))
        data = {"dataset": dataset, "folder": folder, "holdout": self.holdout}
        return self._job(budget, kind="train", model=model, recipe=recipe, **data)

    @property
    def _family(self) -> str:
        """Whose shapes and learning rates the architecture takes."""
        return "vit" if self.arch in ("vit", "vit-gelu") else "uvit"

    def _budget(self, dataset: str | None) -> Budget:
        if self.recipe and not self.budget:
            return BUDGETS["demo" if self.recipe == "demo" else "paper"]
        return BUDGETS[self.budget or BUDGET_OF.get(dataset, "laptop")]

    def _model(
        self, budget: Budget, preset: presets.Preset, scale: str | None, classes: int, tanh_head: bool
    ) -> ModelSpec:
        """The budget's shape for this architecture; or, if it has none, one with the parameters of its ViT."""
        is_text = preset.context is not None
        shared = _given(img_size=preset.img_size, patch_size=preset.patch_size, context=preset.context)
        shared |= _given(img_size=self.img_size, patch_size=self.patch_size)
        if (self.qk_norm or is_text) and not self.no_qk_norm:
            shared["qk_norm"] = True
        shared |= _given(init=self.init)
        vits = budget.text_vit if is_text else budget.vit
        require_choice("scale", scale or "base", vits)
        shapes = vits if is_text or self._family == "vit" else budget.uvit
        depth, heads, dim = shapes[scale] if scale else budget.toy_shapes[0]
        sizes: dict[str, Any] = {"depth": depth, "num_heads": heads, "embed_dim": dim}
        sizes |= _given(depth=self.depth, num_heads=self.heads, embed_dim=self.dim, mlp_ratio=self.mlp_ratio)
        model = ModelSpec(self.arch, **sizes, **shared, pre_logits=tanh_head)
        if scale and self.dim is None and (is_text or model.mlp_ratio != 4 or self.arch not in ARCHITECTURES):
            vit = ModelSpec("vit", *vits[scale], **shared)
            is_free = model.source and self.depth is None and self.heads is None
            uvits = [] if is_text else [ModelSpec("uvit", *budget.uvit[scale], **shared)]
            return match_size(model, vit, classes, [*uvits, vit] if is_free else [])
        return model

    def _preset_name(self, budget: Budget, dataset: str, is_text: bool) -> str:
        if is_text:
            for_images = _given(recipe=self.recipe, img_size=self.img_size, patch_size=self.patch_size)
            require(not for_images, f"{dataset} is text, so {' and '.join(for_images)} cannot be set")
            require(budget.text_recipe, "The paper has no protocol for text. Use the laptop budget.")
            return str(budget.text_recipe)
        if self.recipe:
            return budget.toy_recipe if self.recipe == "toy" else self.recipe
        return budget.table2_recipe if dataset in budget.table2 + budget.table6 else budget.recipe


@dataclass(frozen=True, kw_only=True)
class TransferOptions(ScheduleOptions):
    method: Literal["probe", "finetune"] = "probe"
    weights: str | None = None
    """A run's folder, a weights file or a hub name, in place of the budget's pre-trained model."""
    recipe: Literal["toy"] | None = None
    """Use 100 epochs of the toy recipe, at its one learning rate: one reading of the paper's appendix B."""
    rates: tuple[float, ...] | None = None
    """The grid from which the learning rate is picked, on a validation split."""

    def job(self, workspace: Workspace) -> Job:
        dataset, folder = self._located(workspace)
        budget = BUDGETS[self.budget or BUDGET_OF.get(dataset, "laptop")]
        dataset = dataset or budget.transfer_to[0]
        _, is_text = workspace.describe(dataset, folder)
        require(not is_text, f"Transfer needs images, and found none in {dataset}")
        recipe, rates, extend, small_set_epochs = presets.TOY_TRANSFER if self.recipe else budget.transfer[self.method]
        if small_set_epochs and dataset in presets.SMALL_SETS:
            recipe = recipe.with_epochs(small_set_epochs)
        if dataset in presets.DIGIT_AUGMENTATION and recipe.augmentation.padding:
            recipe = replace(recipe, augmentation=presets.DIGIT_AUGMENTATION[dataset])
        rates = tuple(sorted(set(self.rates or rates)))
        require(all(0 < rate < math.inf for rate in rates), f"rates must be positive, not {rates}")
        parent = self._backbone(budget, budget.table5[0], self.weights, workspace)
        data = {"dataset": dataset, "folder": folder, "img_size": self.img_size, "holdout": HOLDOUT}
        search = {"rates": rates, "extend": (extend and not self.rates) or None}
        return self._job(budget, kind=self.method, parent=parent, recipe=self._rescheduled(recipe), **search, **data)


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(Options):
    dataset: str | None = None
    """imagenet_seg, voc, ecssd, shapes, or a folder of your own that holds images/ and masks/."""
    weights: str | None = None
    """A run's folder, a weights file or a hub name, in place of the budget's pre-trained model."""
    baseline: Literal["background", "blob", "untrained"] | None = None
    """Score a map that has learnt nothing."""

    def job(self, workspace: Workspace) -> Job:
        dataset, folder = self._located(workspace)
        require(not (self.weights and self.baseline), "Give --weights or --baseline, not both")
        budget = BUDGETS[
            self.budget or BUDGET_OF.get(dataset, "paper" if dataset in BUDGETS["paper"].mask_sets else "laptop")
        ]
        parent: Any = self._backbone(budget, budget.attention_from, self.weights, workspace)
        if self.baseline:
            parent = parent.model if self.baseline == "untrained" else self.baseline
        return self._job(budget, kind="masks", parent=parent, dataset=dataset or budget.mask_sets[0], folder=folder)
