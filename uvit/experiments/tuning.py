"""What `--tune` searches: from words such as "weight-decay" or "dropout=0,0.1,0.2" to the axes of a search."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace

from uvit.data.augment import Augmentation
from uvit.runs.overrides import override_recipe, setting
from uvit.runs.sweep import Axis, learning_rates, starting_trials
from uvit.system.errors import UvitError, require, require_choice
from uvit.training.recipes import Recipe

# Any real-valued setting can be searched among values that the user gives. These have values of their own.
TUNABLE = [each.name for part in (Recipe, Augmentation) for each in fields(part) if each.type in (float, float | None)]
DEFAULT_AXES = {
    "weight_decay": Axis("weight_decay", (0.001, 0.03, 0.1, 0.3), factor=3, lowest=0.001, highest=30),
    "dropout": Axis("dropout", (0.0, 0.1, 0.2)),
}
SPARE_TRIALS = 2  # for each setting, beyond its starting values


def axes_of(words: Sequence[str], rates: Sequence[float], recipe: Recipe) -> list[Axis]:
    """The learning rate is first, and is always searched: a preset's would favour the model it was chosen for."""
    axes = {"lr": learning_rates(rates)}
    for word in words:
        name, has_values, listed = word.partition("=")
        name = name.replace("-", "_")
        require_choice("The setting to tune", name, TUNABLE)
        if name == "lr":
            axes[name] = learning_rates(_numbers(name, listed) if has_values else rates)
        elif has_values:
            axes[name] = _starting_near(Axis(name, _numbers(name, listed)), setting(recipe, name))
            require(len(axes[name].values) > 1, f"To tune {name}, give at least two values")
        else:
            require(name in DEFAULT_AXES, f"Give the values of {name} to try, as in {name}=0,0.1,0.2")
            axis, own = DEFAULT_AXES[name], setting(recipe, name)
            axes[name] = replace(axis, values=tuple(dict.fromkeys((own, *axis.values))))
        for value in axes[name].values:
            override_recipe(recipe, {name: value})  # refuses a bad value now, and not hours into the search
    return list(axes.values())


def length_of(axes: Sequence[Axis], asked: int | None) -> int | None:
    """The number of trials that each model gets. A sweep of the learning rate alone goes on until it has a peak."""
    least = starting_trials(axes)
    require(asked is None or asked >= least, f"This search starts with {least} trials, so trials cannot be {asked}")
    return asked or (least + SPARE_TRIALS * len(axes) if len(axes) > 1 else None)


def _numbers(name: str, listed: str) -> tuple[float, ...]:
    problem = f"The values of {name} to try must be numbers from 0 up, with commas between them, not {listed!r}"
    try:
        values = sorted({float(word) for word in listed.split(",")})
    except ValueError:
        raise UvitError(problem) from None
    require(all(0 <= value < math.inf for value in values), problem)
    return tuple(values)


def _starting_near(axis: Axis, own: float) -> Axis:
    return replace(axis, values=tuple(sorted(axis.values, key=lambda value: abs(value - own))))
