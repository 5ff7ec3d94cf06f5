"""The flags of the three scripts and `uvit compare`. They choose a preset and override its settings."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from uvit.experiments import presets
from uvit.experiments.configurations import find_dataset, locate_dataset, segmentation, toy_training, training, transfer
from uvit.experiments.presets import BUDGET_OF, BUDGETS, Budget, BudgetName, Scale
from uvit.runs.job import External, Job
from uvit.runs.overrides import NAMES, Settings
from uvit.runs.workspace import Workspace
from uvit.system.errors import require, require_within


@dataclass(frozen=True, kw_only=True)
class Overrides:
    def settings(self) -> Settings:
        """Each flag that was given and is named after a field of ModelSpec, Recipe or Augmentation."""
        flags = {name: value for name, value in asdict(self).items() if name != "arch"}
        return {name: value for name, value in flags.items() if name in NAMES and value is not False}


@dataclass(frozen=True, kw_only=True)
class Options(Overrides):
    budget: BudgetName | None = None
    """A preset of sizes and schedules. Default: the one that the data set belongs to."""
    arch: str = "uvit"
    """uvit, xvit, vit, vit-gelu, uvit-after, or module:Block."""
    scale: Scale | None = None
    """One of the budget's three sizes; at the paper budget, those of Table 1."""
    dataset: str | None = None
    """A known data set, or a folder of your own: its name in the data folder, or its path."""
    seed: int = 0

    def _dataset_name(self, workspace: Workspace) -> str | None:
        return locate_dataset(self.dataset, workspace)[0] if self.dataset else None

    def _backbone(self, budget: Budget, dataset: str, weights: str | None, workspace: Workspace) -> Any:
        if weights:
            return External.at(weights, self.arch)
        return training(budget, find_dataset(dataset, workspace), self.arch, self.scale or budget.control_scale)


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions(Overrides):
    epochs: int | None = None
    """Also stretches the warm-up and the decay."""
    batch_size: int | None = None
    """The global batch. The large and DeiT recipes scale their learning rate with it."""
    img_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(ScheduleOptions):
    """Each overrides the budget's preset."""

    depth: int | None = None
    """The number of layers."""
    heads: int | None = None
    """The number of attention heads."""
    patch_size: int | None = None
    qk_norm: bool = False
    """Normalise queries and keys. Text models do, unless --no-qk-norm."""
    no_qk_norm: bool = False
    init: Literal["fan_in"] | None = None
    """Start the blocks' weights at a std of 1/sqrt(fan_in), in place of 0.02."""
    split_qkv: bool = False
    """Muon orthogonalises W_Q, W_K and W_V apart."""
    min_lr: float | None = None
    """The rate at which the cosine ends."""
    warmup_epochs: float | None = None
    warmup_steps: int | None = None
    """Takes the place of --warmup-epochs."""
    schedule_epochs: float | None = None
    """The epoch at which the cosine ends, if not the last."""
    weight_decay: float | None = None
    decay_on: Literal["all", "matrices"] | None = None
    """With matrices, weight decay spares biases, norms, tokens and positions."""
    clip_norm: float | None = None
    """The largest gradient norm. 0 turns clipping off."""
    dropout: float | None = None
    mixup: float | None = None
    """MixUp's alpha. 0 turns it off."""
    cutmix: float | None = None
    """CutMix's alpha. 0 turns it off."""

    def settings(self) -> Settings:
        for name in ("min_lr", "clip_norm", "mixup", "cutmix"):
            require_within(name, getattr(self, name), 0, 10**6)
        settings = super().settings() | {"num_heads": self.heads}
        if self.no_qk_norm:
            settings["qk_norm"] = False
        if self.decay_on:
            settings["decay_all"] = self.decay_on == "all"
        return settings


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TrainingOptions, Options):
    dim: int | None = None
    """With --depth and --heads, and without --scale: a toy model."""
    mlp_ratio: float | None = None
    """The FFN's width over the model's. With --scale, the model is widened to keep its parameter count."""
    recipe: Literal["toy", "large", "deit", "demo"] | None = None
    optimizer: Literal["adamw", "muon"] | None = None
    lr: float | None = None
    """The peak learning rate."""
    holdout: float | None = None
    """Hold this share of the training set out and score it, in place of the test set."""

    def settings(self) -> Settings:
        return super().settings() | {"embed_dim": self.dim}

    def job(self, workspace: Workspace) -> Job:
        if self.recipe and not self.budget:
            budget = BUDGETS["demo" if self.recipe == "demo" else "paper"]
        else:
            budget = BUDGETS[self.budget or BUDGET_OF.get(self._dataset_name(workspace), "laptop")]
        has_own_shape = self.scale is None and (self.depth, self.heads, self.dim) != (None, None, None)
        asks_for_a_toy = has_own_shape or (self.recipe == "toy" and self.budget is None)
        data = find_dataset(self.dataset or (budget.table2 if asks_for_a_toy else budget.table5)[0], workspace)
        preset = budget.toy_recipe if self.recipe == "toy" else self.recipe
        on_images = preset or budget.recipe_for(data.name)
        is_the_papers_toy = self.scale is None and (budget.name, on_images) == ("paper", "toy")
        if (has_own_shape or is_the_papers_toy) and not data.is_text:
            job = toy_training(budget, data, self.arch, budget.toy_shapes[0], on_images, **self.settings())
        else:
            job = training(budget, data, self.arch, self.scale or budget.control_scale, preset, **self.settings())
        return replace(job, seed=self.seed, holdout=self.holdout)


@dataclass(frozen=True, kw_only=True)
class TransferOptions(ScheduleOptions, Options):
    method: Literal["probe", "finetune"] = "probe"
    weights: str | None = None
    """A run's folder, a weights file or a hub name, in place of the budget's pre-trained model."""
    recipe: Literal["toy"] | None = None
    """Use 100 epochs of the toy recipe, at its one learning rate: one reading of the paper's appendix B."""
    rates: tuple[float, ...] | None = None
    """The grid from which the learning rate is picked, on a validation split."""

    def job(self, workspace: Workspace) -> Job:
        budget = BUDGETS[self.budget or BUDGET_OF.get(self._dataset_name(workspace), "laptop")]
        data = find_dataset(self.dataset or budget.transfer_to[0], workspace)
        preset = presets.TOY_TRANSFER if self.recipe else budget.transfer[self.method]
        if self.rates:
            preset = preset._replace(rates=self.rates, extend=False)
        backbone = self._backbone(budget, budget.table5[0], self.weights, workspace)
        return transfer(budget, data, backbone, self.method, preset, **self.settings()).with_seed(self.seed)


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(Options):
    dataset: str | None = None
    """imagenet_seg, voc, ecssd, shapes, or a folder of your own that holds images/ and masks/."""
    weights: str | None = None
    """A run's folder, a weights file or a hub name, in place of the budget's pre-trained model."""
    baseline: Literal["background", "blob", "untrained"] | None = None
    """Score a map that has learnt nothing."""

    def job(self, workspace: Workspace) -> Job:
        require(not (self.weights and self.baseline), "Give --weights or --baseline, not both")
        name = self._dataset_name(workspace)
        other = "paper" if name in BUDGETS["paper"].mask_sets else "laptop"
        budget = BUDGETS[self.budget or BUDGET_OF.get(name, other)]
        maps_of = self._backbone(budget, budget.attention_from, self.weights, workspace)
        if self.baseline:
            maps_of = maps_of.model if self.baseline == "untrained" else self.baseline
        return segmentation(budget, self.dataset or budget.mask_sets[0], maps_of, workspace).with_seed(self.seed)
