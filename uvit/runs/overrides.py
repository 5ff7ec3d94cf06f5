"""Changing settings of a preset by name. Every field of ModelSpec, Recipe and Augmentation is such a setting."""

from dataclasses import fields, replace
from typing import Any

from uvit.data.augment import Augmentation
from uvit.models.spec import ModelSpec
from uvit.system.errors import require_choice
from uvit.training.recipes import Recipe

Settings = dict[str, Any]  # a value of None leaves the preset's own
NAMES = [each.name for owner in (ModelSpec, Recipe, Augmentation) for each in fields(owner)]


def settings_of(owner: Any, settings: Settings) -> Settings:
    """Those of `settings` that are fields of the class `owner`."""
    for name in settings:
        require_choice("The setting", name, NAMES)
    found = {}
    for field in fields(owner):
        if (value := settings.get(field.name)) is not None:
            # An optional setting is off when it is None, and must be spelt so to give the same job.
            is_off = field.default is None and (value is False or value == "adamw")
            found[field.name] = None if is_off else value
    return found


def override_recipe(recipe: Recipe, settings: Settings) -> Recipe:
    """Another length stretches the schedule, and another batch may scale the rate, unless those are set too."""
    given = settings_of(Recipe, settings)
    if "epochs" in given:
        recipe = recipe.with_epochs(given["epochs"])
    if "batch_size" in given:
        recipe = recipe.with_batch_size(given["batch_size"])
    if "warmup_epochs" in given:
        given.setdefault("warmup_steps", None)
    if given.get("clip_norm") == 0:
        given["clip_norm"] = None
    augmentation = given.pop("augmentation", recipe.augmentation)
    return replace(recipe, **given, augmentation=replace(augmentation, **settings_of(Augmentation, settings)))


def setting(recipe: Recipe, name: str) -> Any:
    """The value of a setting of the recipe or of its augmentation; 0 for one that is off."""
    return getattr(recipe if hasattr(recipe, name) else recipe.augmentation, name) or 0
