"""The complete job for a model and a data set at a budget. Experiments and the scripts' flags both come here."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from uvit.data.augment import Augmentation
from uvit.data.catalogue import locate
from uvit.experiments import presets
from uvit.experiments.presets import Budget, Preset, Shape
from uvit.models.matching import match_size
from uvit.models.spec import ModelSpec
from uvit.runs.job import External, Job
from uvit.runs.overrides import Settings, override_recipe, settings_of
from uvit.runs.sweep import HOLDOUT
from uvit.runs.workspace import Workspace
from uvit.system.errors import require, require_choice


class Dataset(NamedTuple):
    name: str
    folder: Path | None  # holds it, if the data folder does not
    classes: int
    is_text: bool
    train_images: int | None


def locate_dataset(name_or_path: str, workspace: Workspace) -> tuple[str, Path | None]:
    name, folder = locate(name_or_path, workspace.data_dir)
    return name, None if folder == workspace.data_dir else folder


def find_dataset(name_or_path: str, workspace: Workspace) -> Dataset:
    name, folder = locate_dataset(name_or_path, workspace)
    return Dataset(name, folder, *workspace.describe(name, folder), workspace.train_images(name, folder))


def training(budget: Budget, data: Dataset, arch: str, scale: str, preset: str | None = None, **settings: Any) -> Job:
    """A model of one of the budget's three sizes, as in Table 5. `settings` override the preset's.

    An architecture for which the budget has no shape is given the parameter count of its ViT.
    """
    vits = budget.text_vit if data.is_text else budget.vit
    if data.is_text:
        for_images = [name for name in ("img_size", "patch_size") if settings.get(name)]
        for_images += [*settings_of(Augmentation, settings), *(["recipe"] if preset else [])]
        require(not for_images, f"{data.name} is text, so {' and '.join(for_images)} cannot be set")
        require(budget.text_recipe, "The paper has no protocol for text. Use the laptop budget.")
        preset = budget.text_recipe
    require_choice("scale", scale, vits)
    family = "vit" if arch in ("vit", "vit-gelu") else "uvit"  # whose shapes and learning rates it takes
    chosen = presets.lookup(preset or budget.recipe_for(data.name), data.name, family, scale)
    shapes = vits if data.is_text or family == "vit" else budget.uvit
    model = _model(arch, shapes[scale], chosen, settings)

    if not settings.get("embed_dim") and (data.is_text or model.mlp_ratio != 4 or model.source):
        shared = {name: settings.get(name) for name in ("img_size", "patch_size", "context", "qk_norm")}
        vit = _model("vit", vits[scale], chosen, shared)
        known = [vit] if data.is_text else [_model("uvit", budget.uvit[scale], chosen, shared), vit]
        may_take_their_shape = model.source and not (settings.get("depth") or settings.get("num_heads"))
        model = match_size(model, vit, data.classes, known if may_take_their_shape else [])
    return _training(budget, data, model, chosen, settings)


def toy_training(
    budget: Budget, data: Dataset, arch: str, shape: Shape, preset: str | None = None, **settings: Any
) -> Job:
    """A model of a given shape with the tanh head, as in Tables 2 and 6. `settings` override the preset's."""
    preset = preset or budget.table2_recipe
    chosen = presets.lookup(preset, data.name, "uvit", scale=None)
    model = _model(arch, shape, chosen, {"pre_logits": preset not in ("large", "deit"), **settings})
    return _training(budget, data, model, chosen, settings)


def _model(arch: str, shape: Shape, preset: Preset, settings: Settings) -> ModelSpec:
    own: Settings = dict(zip(("depth", "num_heads", "embed_dim"), shape, strict=True))
    inputs: Settings = {"img_size": preset.img_size, "patch_size": preset.patch_size, "context": preset.context}
    qk_norm: Settings = {"qk_norm": True if preset.context else None}  # text models have it
    return ModelSpec(arch, **own | inputs | qk_norm | settings_of(ModelSpec, settings))


def _training(budget: Budget, data: Dataset, model: ModelSpec, preset: Preset, settings: Settings) -> Job:
    recipe = override_recipe(preset.recipe, settings)
    if recipe.warmup_steps and data.train_images and not data.is_text and settings.get("warmup_steps") is None:
        # A warm-up in steps was chosen for ImageNet, where it is a tenth of the run. On a small set it would be all.
        steps = recipe.epochs * max(1, data.train_images // recipe.batch_size)
        if recipe.warmup_steps > steps / 2:
            recipe = replace(recipe, warmup_steps=None, warmup_epochs=recipe.epochs / 10)
    return Job(kind="train", model=model, recipe=recipe, dataset=data.name, folder=data.folder, budget=budget.name)


def transfer(
    budget: Budget,
    data: Dataset,
    backbone: Job | External,
    method: Literal["probe", "finetune"],
    preset: presets.Transfer | None = None,
    **settings: Any,
) -> Job:
    """A probe or a fine-tuning, as in Table 4. `settings` override the recipe's, and the backbone's `img_size`."""
    require(not data.is_text, f"Transfer needs images, and found none in {data.name}")
    recipe, rates, extend, small_set_epochs = preset or budget.transfer[method]
    require(all(0 < rate < math.inf for rate in rates), f"rates must be positive, not {rates}")
    if small_set_epochs and data.train_images and data.train_images < presets.SMALL_SET:
        recipe = recipe.with_epochs(small_set_epochs)
    if data.name in presets.DIGIT_AUGMENTATION and recipe.augmentation.padding:
        recipe = replace(recipe, augmentation=presets.DIGIT_AUGMENTATION[data.name])
    return Job(
        kind=method,
        parent=backbone,
        dataset=data.name,
        folder=data.folder,
        img_size=settings.get("img_size"),
        recipe=override_recipe(recipe, settings),
        holdout=HOLDOUT,
        rates=tuple(sorted(set(rates))),
        extend=extend or None,
        budget=budget.name,
    )


def segmentation(budget: Budget, masks: str, maps_of: Job | External | ModelSpec | str, workspace: Workspace) -> Job:
    """Attention maps scored as masks, as in Table 3. `maps_of` may be an untrained model, "background" or "blob"."""
    name, folder = locate_dataset(masks, workspace)
    return Job(kind="masks", parent=maps_of, dataset=name, folder=folder, budget=budget.name)
