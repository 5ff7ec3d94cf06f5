"""The three budgets, written out: which models, data and schedules stand for the paper's at each."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from uvit.data.augment import Augmentation
from uvit.data.catalogue import BUNDLED
from uvit.models.registry import UVIT_SHAPES, VIT_SHAPES
from uvit.training.recipes import RECIPES, TRANSFER_RECIPES, Recipe

Shape = tuple[int, int, int]  # layers, heads, width
Scale = Literal["small", "base", "large"]
BudgetName = Literal["demo", "laptop", "paper"]
SCALES = ("small", "base", "large")
OTHER = "any other data set"


class Preset(NamedTuple):
    recipe: Recipe
    img_size: int | None = None
    patch_size: int | None = None
    context: int | None = None


# Digits must not be mirrored: SVHN gets only a crop (appendix B.1), and the 8 px digits nothing.
DIGIT_AUGMENTATION = {"svhn": Augmentation(padding=2), "digits": Augmentation()}
TOY = RECIPES["toy"]
TOY_SVHN, TOY_DIGITS = (replace(TOY, augmentation=DIGIT_AUGMENTATION[name]) for name in ("svhn", "digits"))
# The laptop budget shrinks these, and so warms up for a tenth of a run.
SHORT, SHORT_SVHN, SHORT_DIGITS = (replace(recipe, epochs=100) for recipe in (TOY, TOY_SVHN, TOY_DIGITS))

# By recipe, then data set. "laptop" is the toy recipe at the laptop budget.
PRESETS = {
    "demo": {
        "digits": Preset(RECIPES["demo"], img_size=8, patch_size=2),
        OTHER: Preset(RECIPES["demo"], img_size=32, patch_size=8),
    },
    "laptop": {
        "cifar10": Preset(SHORT.with_epochs(20), img_size=32, patch_size=8),
        "cifar100": Preset(SHORT.with_epochs(20), img_size=32, patch_size=8),
        "svhn": Preset(SHORT_SVHN.with_epochs(20), img_size=32, patch_size=8),
        "stl10": Preset(SHORT, img_size=32, patch_size=8),
        "tiny_imagenet": Preset(SHORT.with_epochs(10), img_size=64, patch_size=8),
        "imagenette": Preset(SHORT, img_size=64, patch_size=8),
        "digits": Preset(SHORT_DIGITS.with_epochs(20), img_size=32, patch_size=8),
        "shapes": Preset(SHORT.with_epochs(20), img_size=32, patch_size=8),
        OTHER: Preset(SHORT.with_epochs(20), img_size=64, patch_size=8),
    },
    "toy": {
        "svhn": Preset(TOY_SVHN, img_size=32, patch_size=4),
        "stl10": Preset(TOY, img_size=96, patch_size=4),
        "digits": Preset(TOY_DIGITS, img_size=8, patch_size=4),
        OTHER: Preset(TOY, img_size=32, patch_size=4),
    },
    "large": {OTHER: Preset(RECIPES["large"], img_size=224, patch_size=16)},
    "deit": {OTHER: Preset(RECIPES["deit"], img_size=224, patch_size=16)},
    "text": {OTHER: Preset(RECIPES["text"], context=64)},
    "demo text": {OTHER: Preset(replace(RECIPES["text"], lr=8e-3, epoch_steps=20, warmup_steps=10), context=16)},
}
# What the laptop sweeps chose on CIFAR-100. No one rate suits all six: the widest uViT stalls at 4e-3.
LAPTOP_RATES = {
    "vit": {"small": 1.6e-2, "base": 8e-3, "large": 2e-3},
    "uvit": {"small": 4e-3, "base": 2e-3, "large": 1e-3},
}


def lookup(name: str, dataset: str, family: str, scale: str | None) -> Preset:
    """`family` is "vit" or "uvit". A toy model has no `scale`."""
    preset = PRESETS[name].get(dataset, PRESETS[name][OTHER])
    if (name, dataset, scale) == ("large", "inat2021", "large"):  # as in appendix B.2
        return preset._replace(recipe=preset.recipe.with_batch_size(2 * preset.recipe.batch_size))
    if name == "laptop" and scale:
        return preset._replace(recipe=replace(preset.recipe, lr=LAPTOP_RATES[family][scale]))
    return preset


PROBE = TRANSFER_RECIPES["probe"]
FINETUNE = TRANSFER_RECIPES["finetune"]


class Transfer(NamedTuple):
    recipe: Recipe
    rates: tuple[float, ...]
    extend: bool = False  # go on beyond `rates` while the best lies on an edge
    small_set_epochs: int | None = None  # for fewer than SMALL_SET training images


SMALL_SET = 10_000
TOY_TRANSFER = Transfer(SHORT, (SHORT.lr,))


@dataclass(frozen=True, kw_only=True)
class Budget:
    name: str
    caveat: str
    recipe: str  # a key of PRESETS, for images
    toy_recipe: str = "toy"  # what --recipe toy means
    table2_recipe: str  # for the data sets of Tables 2 and 6
    text_recipe: str | None = None
    vit: dict[str, Shape]
    uvit: dict[str, Shape]
    text_vit: dict[str, Shape]
    toy_shapes: tuple[Shape, ...] = ((6, 4, 128), (6, 4, 160), (12, 4, 128))
    table2: tuple[str, ...] = ("cifar10", "cifar100")
    table6: tuple[str, ...] = ("svhn", "stl10")
    table5: tuple[str, ...]  # the first one's models are transferred, weighed and controlled
    sweeps_table5: bool = False  # on its first data set, whose rates its others take, and on any it does not list
    transfer_to: tuple[str, ...]
    transfer: dict[Literal["probe", "finetune"], Transfer]
    attention_from: str
    mask_sets: tuple[str, ...]
    text: str | None
    control_scale: str = "base"
    sweep_centre: float | None = None  # on images, in place of the first model's own learning rate
    seeds: tuple[int, ...]  # for comparisons; all else has seed 0
    study_epochs: int | None = None  # shortens the experiments that go beyond the paper

    def recipe_for(self, images: str) -> str:
        return self.table2_recipe if images in self.table2 + self.table6 else self.recipe

    @property
    def notice(self) -> str:
        """For every table and figure, since they travel alone."""
        return f"Budget: {self.name}. {self.caveat}"


BUDGETS = {
    "demo": Budget(
        name="demo",
        caveat="Tiny models on bundled data: this shows the machinery and is no evidence.",
        recipe="demo",
        table2_recipe="demo",
        text_recipe="demo text",
        vit={"small": (3, 4, 16), "base": (3, 4, 28), "large": (3, 4, 48)},
        uvit={"small": (3, 4, 28), "base": (3, 4, 48), "large": (3, 4, 80)},
        text_vit={"base": (2, 2, 24)},
        toy_shapes=((2, 4, 32), (2, 4, 40), (4, 4, 32)),
        table2=("digits",),
        table6=("shapes",),
        table5=("digits", "shapes"),
        transfer_to=("shapes",),
        transfer={
            "probe": Transfer(PROBE.with_epochs(10), (1e-2, 1e-1, 1.0)),
            "finetune": Transfer(FINETUNE.with_epochs(2), (1e-3, 3e-3, 1e-2)),
        },
        attention_from="shapes",
        mask_sets=("shapes",),
        text="sums",
        seeds=(0, 1),
        study_epochs=1,
    ),
    "laptop": Budget(
        name="laptop",
        caveat="Small models and short schedules: evidence at this size only, not the paper's protocol.",
        recipe="laptop",
        toy_recipe="laptop",
        table2_recipe="laptop",
        text_recipe="text",
        vit={"small": (6, 4, 24), "base": (6, 4, 48), "large": (6, 4, 96)},
        uvit={"small": (6, 4, 40), "base": (6, 4, 80), "large": (6, 4, 160)},
        text_vit={"small": (4, 4, 64), "base": (4, 4, 128), "large": (4, 4, 192)},
        table5=("cifar100", "tiny_imagenet"),
        sweeps_table5=True,
        transfer_to=("svhn", "cifar10", "stl10"),
        transfer={
            "probe": Transfer(
                PROBE.with_epochs(20), (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1), extend=True, small_set_epochs=100
            ),
            "finetune": Transfer(FINETUNE.with_epochs(3), (1e-3, 3e-3, 1e-2), extend=True, small_set_epochs=15),
        },
        attention_from="tiny_imagenet",
        mask_sets=("voc", "ecssd"),
        text="shakespeare",
        sweep_centre=4e-3,  # the toy recipe's own learning rate is too low for models this narrow
        seeds=(0, 1, 2),
    ),
    "paper": Budget(
        name="paper",
        caveat="The paper's own models and recipes.",
        recipe="large",
        table2_recipe="toy",
        vit=VIT_SHAPES,
        uvit=UVIT_SHAPES,
        text_vit={},
        table5=("imagenet1k", "places365", "inat2021"),
        transfer_to=("svhn", "cifar10", "cifar100", "stl10"),
        transfer={
            "probe": Transfer(PROBE, (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)),
            "finetune": Transfer(replace(FINETUNE, precision="fp16"), (1e-5, 3e-5, 1e-4, 3e-4, 1e-3)),
        },
        attention_from="imagenet1k",
        mask_sets=("imagenet_seg", "voc"),
        text=None,
        control_scale="small",
        seeds=(0,),
    ),
}
# The budget that a data set brings when none is named. Any other brings "laptop".
BUDGET_OF: dict[str | None, str] = {None: "demo", "digits": "demo", "shapes": "demo", "sums": "demo"}
BUDGET_OF |= dict.fromkeys(("cifar10", "cifar100", "svhn", "stl10", "imagenet1k", "places365", "inat2021"), "paper")


def default_budget(dataset: str | None) -> str:
    """Of a comparison."""
    return "demo" if dataset in BUNDLED else "laptop"
