"""The three budgets: which models, data and schedules stand for the paper's at each."""

from dataclasses import dataclass, replace

from uvit.data.catalogue import BUNDLED, native_side
from uvit.models.registry import UVIT_SHAPES, VIT_SHAPES
from uvit.training.recipes import RECIPES, Recipe, for_dataset

Shape = tuple[int, int, int]  # layers, heads, width
NOTEBOOK_BUDGET = "laptop"
SCALES = ("small", "base", "large")
TOY_SHAPES = ((6, 4, 128), (6, 4, 160), (12, 4, 128))
TOY_DATASETS = ("cifar10", "cifar100", "svhn", "stl10")
SEARCH_RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2)
# The rate of SEARCH_RATES with the best mean held-out accuracy over the middle pair (experiment "rates").
LAPTOP_RATE = 4e-3
# Sets of a few thousand images get this many times the epochs at the laptop budget.
LAPTOP_REPEATS = {"stl10": 5, "imagenette": 5}


@dataclass(frozen=True)
class Budget:
    name: str
    caveat: str
    vit: dict[str, Shape]
    uvit: dict[str, Shape]
    toy_shapes: tuple[Shape, ...]
    table2: tuple[str, ...]
    table6: tuple[str, ...]
    table5: tuple[str, ...]  # the first one's models are transferred, weighed and controlled
    transfer_to: tuple[str, ...]
    attention_from: str
    mask_sets: tuple[str, ...]
    control_scale: str
    seeds: tuple[int, ...]  # for the first data set of Table 5, and the controls; all else has seed 0
    transfer_epochs: dict[str, int]
    transfer_rates: dict[str, tuple[float, ...]]
    search_rates: tuple[float, ...] = SEARCH_RATES
    low_rates: tuple[float, ...] = (1e-3, 2e-3)  # for the largest pair, whose uViT can stall at the shared rate


def _widths(depth: int, *widths: int) -> dict[str, Shape]:
    return {scale: (depth, 4, width) for scale, width in zip(SCALES, widths, strict=True)}


BUDGETS = {
    "demo": Budget(
        name="demo",
        caveat="Tiny models on bundled data: this shows the machinery and is no evidence.",
        vit=_widths(3, 16, 28, 48),
        uvit=_widths(3, 28, 48, 80),
        toy_shapes=((2, 4, 32), (2, 4, 40), (4, 4, 32)),
        table2=("digits",),
        table6=("shapes",),
        table5=("digits", "shapes"),
        transfer_to=("shapes",),
        attention_from="shapes",
        mask_sets=("shapes",),
        control_scale="base",
        seeds=(0, 1),
        transfer_epochs={"probe": 10, "finetune": 2},
        transfer_rates={"probe": (1e-2, 1e-1, 1.0), "finetune": (1e-3, 3e-3, 1e-2)},
        search_rates=(5e-4, 4e-3, 3.2e-2),
        low_rates=(5e-4,),
    ),
    "laptop": Budget(
        name="laptop",
        caveat="Small models and short schedules: evidence at this size only, not the paper's protocol.",
        vit=_widths(6, 24, 48, 96),
        uvit=_widths(6, 40, 80, 160),
        toy_shapes=TOY_SHAPES,
        table2=TOY_DATASETS[:2],
        table6=TOY_DATASETS[2:],
        table5=("cifar100", "imagenette"),
        transfer_to=("svhn", "cifar10", "stl10"),
        attention_from="imagenette",
        mask_sets=("voc",),
        control_scale="base",
        seeds=(0, 1, 2),
        transfer_epochs={"probe": 20, "finetune": 3},
        transfer_rates={"probe": (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1), "finetune": (3e-4, 1e-3, 3e-3, 1e-2)},
    ),
    "paper": Budget(
        name="paper",
        caveat="The paper's own models and recipes.",
        vit=VIT_SHAPES,
        uvit=UVIT_SHAPES,
        toy_shapes=TOY_SHAPES,
        table2=TOY_DATASETS[:2],
        table6=TOY_DATASETS[2:],
        table5=("imagenet1k", "places365", "inat2021"),
        transfer_to=("svhn", "cifar10", "cifar100", "stl10"),
        attention_from="imagenet1k",
        mask_sets=("imagenet_seg", "voc"),
        control_scale="small",
        seeds=(0,),
        transfer_epochs={"probe": 50, "finetune": 20},
        transfer_rates={
            "probe": (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
            "finetune": (1e-5, 3e-5, 1e-4, 3e-4, 1e-3),
        },
    ),
}


def default_budget(dataset: str | None, recipe: str | None) -> str:
    if recipe:
        return "demo" if recipe == "demo" else "paper"
    if dataset is None or dataset in BUNDLED:
        return "demo"
    return "paper" if dataset in TOY_DATASETS + BUDGETS["paper"].table5 else "laptop"


def default_recipe(budget: str, dataset: str) -> str:
    return {"demo": "demo", "laptop": "toy"}.get(budget) or ("toy" if dataset in TOY_DATASETS else "large")


def training_preset(budget: str, recipe_name: str, dataset: str, scale: str | None) -> tuple[Recipe, int, int]:
    """The recipe, image size and patch size. A toy model has no `scale`."""
    recipe = for_dataset(RECIPES[recipe_name], dataset)
    side = native_side(dataset)
    if recipe_name == "demo":
        return (recipe, 8, 2) if dataset == "digits" else (recipe, 32, 8)
    if recipe_name != "toy":
        doubled = (recipe_name, dataset, scale) == ("large", "inat2021", "large")  # as in appendix B.2
        return recipe.with_batch_size(2 * recipe.batch_size) if doubled else recipe, 224, 16
    if budget != "laptop":
        return recipe, side or 32, 4
    recipe = recipe.with_epochs(20 * LAPTOP_REPEATS.get(dataset, 1))
    return replace(recipe, lr=LAPTOP_RATE) if scale else recipe, 32 if side else 64, 8
