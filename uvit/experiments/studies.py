"""The experiments that go beyond the paper."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from uvit.experiments.configurations import toy_training
from uvit.experiments.presets import SCALES
from uvit.experiments.selection import OPTIMIZERS, PAIR, TOY_PAIR, Archs, Selection, named
from uvit.runs.comparison import Entry
from uvit.system.errors import require, require_choice

RIVALS = ("vit-ffn2", "vit-ffn1", "xvit", "uvit-after", "vit-gelu")
# The two readings of appendix B.1 that need runs. Epoch 100 of the second is the third.
READINGS: dict[str, dict[str, Any]] = {"100 epochs": {"epochs": 100, "warmup_epochs": 10}, "200 epochs": {}}


def _settings(chosen: Selection, scales: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """By default, the first data set of Table 5 and the base pair."""
    budget = chosen.budget
    for dataset in chosen.datasets or budget.table5[:1]:
        for size in chosen.scales or scales or [budget.control_scale]:
            yield {"dataset": dataset, "scale": size, "epochs": budget.study_epochs}


def _compared(chosen: Selection, archs: Archs) -> Iterator[Entry]:
    for setting in _settings(chosen):
        yield from chosen.comparison(archs, **setting)


def rates(chosen: Selection) -> Iterator[Entry]:
    return (replace(entry, seeds=()) for entry in _compared(chosen, PAIR))


def muon(chosen: Selection) -> Iterator[Entry]:
    """Both optimisers. Where Table 5 has sweeps, its runs are those of AdamW, so every pair takes part."""
    scales = SCALES if chosen.budget.sweeps_table5 else ()
    for method, setting in product(("AdamW", "Muon"), _settings(chosen, scales)):
        yield from chosen.comparison(PAIR, method, optimizer=method.lower(), **setting)


def controls(chosen: Selection) -> Iterator[Entry]:
    yield from _compared(chosen, named((*PAIR, *RIVALS)) | named(chosen.archs))
    for setting, arch in product(_settings(chosen), PAIR if chosen.budget.name == "paper" else ()):
        job = chosen.job(arch, preset="deit", **chosen.changed(setting))
        yield chosen.entry(arch, setting["scale"], job, "DeiT recipe")


def compare(chosen: Selection) -> Iterator[Entry]:
    """With no architectures named, those of the library."""
    require(len(chosen.datasets) < 2, "A comparison has one data set")
    for name in chosen.optimizers:
        require_choice("optimizer", name, OPTIMIZERS)
    for optimizer in chosen.optimizers or [""]:
        changes = chosen.changes | ({"optimizer": optimizer} if optimizer else {})
        if optimizer == "adamw" and "muon" in chosen.optimizers:
            changes.pop("split_qkv", None)  # it is meant for Muon's section
        section = replace(chosen, changes=changes)
        method = OPTIMIZERS[optimizer] if len(chosen.optimizers) > 1 else ""
        if not chosen.archs:
            for entry in controls(section):
                yield replace(entry, method=", ".join(filter(None, [method, entry.method])))
        for setting in _settings(chosen) if chosen.archs else ():
            yield from section.comparison(chosen.archs, method, dataset=setting["dataset"], scale=setting["scale"])


def qk_norm(chosen: Selection) -> Iterator[Entry]:
    """One grid for all four models, so that what each loses across it can be compared."""
    for setting, normed in product(_settings(chosen, ["large"]), (False, True)):
        for entry in chosen.comparison(PAIR, f"With{'' if normed else 'out'} QK-norm", qk_norm=normed, **setting):
            yield replace(entry, rates=(entry.rates[0] / 2, *entry.rates))


def text(chosen: Selection) -> Iterator[Entry]:
    budget = chosen.budget
    for dataset in (chosen.datasets or [budget.text]) if budget.text else ():
        for scale in chosen.scales or budget.text_vit:
            yield from chosen.comparison((*PAIR, "xvit"), dataset=dataset, scale=scale, epochs=budget.study_epochs)


def nanogpt(chosen: Selection) -> Iterator[Entry]:
    """Our Transformer in the setting for which nanoGPT reports its loss."""
    if chosen.budget.name == "laptop":
        yield Entry("ViT", "base", chosen.job("vit", "shakespeare", qk_norm=False))


def readings(chosen: Selection) -> Iterator[Entry]:
    if chosen.budget.name == "paper":
        for (reading, settings), arch in product(READINGS.items(), TOY_PAIR):
            job = toy_training(chosen.budget, chosen.data("cifar10"), arch, (6, 4, 128), **settings)
            yield chosen.entry(arch, "6x4x128", job, reading)
