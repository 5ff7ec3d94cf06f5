"""Each number in the README's findings, worked out again from the records and the paper's own numbers."""

import math
import re

import pandas as pd
from harness import ROOT
from scipy.stats import ttest_rel

import uvit

# Names and conventions that hold digits.
NOT_RESULTS = r"\]\([^)]*\)|CIFAR-10+|ImageNet-1k|Tables 2 and 6|top-1|95% interval"
LAPTOP = {"vit": (24, 48, 96), "uvit": (40, 80, 160)}


def listed(numbers, style):
    *others, last = (format(number, style) for number in numbers)
    return f"{', '.join(others)} and {last}"


def under_the_papers_protocol(finals, reported):
    runs = finals.query("budget == 'paper' and epochs == 200 and optimizer == 'adamw' and arch != 'vit'")
    runs = runs.assign(depth_heads_dim=[f"{run.depth:.0f}x{run.heads:.0f}x{run.dim:.0f}" for run in runs.itertuples()])
    theirs = reported.query("table in (2, 6) and metric == 'top1'").assign(arch=lambda rows: rows.model.str.lower())
    both = runs.merge(theirs, on=["dataset", "depth_heads_dim", "arch"])
    pairs = both.pivot(index=["dataset", "depth_heads_dim"], columns="arch", values=["top1", "rank_pre_head"])
    lead, rank = (pairs[name].uvit - pairs[name].xvit for name in ("top1", "rank_pre_head"))
    assert (lead > 0).all()
    yield f"All {len(both)} of our runs"
    yield f"within {math.ceil(10 * (both.top1 - both.value).abs().max()) / 10} points"
    yield f"in all {len(pairs)} pairs, by {lead.min():.1f} to {lead.max():.1f} points"
    yield f"is lower in {(rank < 0).sum()} of them"


def at_their_best_rates(trainings):
    """Tiny-ImageNet takes the rates of CIFAR-100."""
    plain = "weight_decay == 0.001 and mlp_ratio == 4 and not qk_norm and init.isna() and split_qkv.isna()"
    runs = trainings.query(f"budget == 'laptop' and clip_norm.isna() and {plain}")
    model = ["arch", "dim", "optimizer"]
    best = runs.query("holdout > 0 and dataset == 'cifar100'").sort_values("top1").groupby(model).lr.last()
    return runs[runs.holdout.isna()].merge(best.reset_index())


def in_small_runs(runs):
    def means(dataset, epochs, optimizer, arch):
        rows = runs.query("dataset == @dataset and epochs == @epochs and optimizer == @optimizer and arch == @arch")
        assert not rows.duplicated(["dim", "seed"]).any()
        return rows.groupby("dim").top1.mean()[list(LAPTOP[arch])].to_numpy()

    def leads(*setting):
        return listed(means(*setting, "uvit") - means(*setting, "vit"), "+.1f")

    cifar = runs.query("dataset == 'cifar100' and epochs == 20")
    sizes = cifar[cifar.arch.isin(LAPTOP)].parameters
    yield f"of {round(sizes.min(), -3):,.0f} to {round(sizes.max(), -4):,.0f} parameters, trained for 20 epochs"
    yield f"by {leads('cifar100', 20, 'adamw')} points"
    yield f"it grows: {leads('tiny_imagenet', 10, 'adamw')}"
    yield f"pairs**: {leads('cifar100', 20, 'muon')}"
    best = {arch: max(means("cifar100", 20, each, arch).max() for each in ("adamw", "muon")) for arch in LAPTOP}
    yield f"at {best['vit']:.1f} against uViT's {best['uvit']:.1f}"
    top1 = cifar.query("optimizer == 'adamw' and dim == 48").groupby("arch").top1.mean()
    yield f"it costs {top1['vit'] - top1['vit-gelu']:.1f} points"


def on_text(finals):
    runs = finals.query("dataset == 'shakespeare' and qk_norm")
    vit, ours = (runs[runs.arch == arch].pivot(index="seed", columns="dim", values="loss") for arch in LAPTOP)
    assert (ttest_rel(ours, vit).pvalue < 0.05).tolist() == [False, True, False]
    yield f"higher by {listed(ours.mean().to_numpy() - vit.mean().to_numpy(), '.2f')} nats, though only at the base"


def test_every_number_in_the_findings_follows_from_the_records():
    records = uvit.records(ROOT / "results").sort_values("finished").drop_duplicates("id")
    trainings = records[records.kind == "train"]
    finals = trainings[trainings.holdout.isna()]
    reported = pd.read_csv(ROOT / "results/reported.csv")
    imagenet = reported.query("table == 5 and dataset == 'imagenet1k'").set_index("model").value
    phrases = [
        *under_the_papers_protocol(finals, reported),
        *in_small_runs(at_their_best_rates(trainings)),
        *on_text(finals),
    ]
    phrases.append(f"reported lead of {imagenet['uViT-S'] - imagenet['ViT-S']:.1f} points")

    text = " ".join(re.search(r"## Findings(.*?)\n## ", (ROOT / "README.md").read_text("utf-8"), re.S)[1].split())
    for phrase in phrases:
        assert phrase in text
        text = text.replace(phrase, "")
    assert not re.findall(r"\d[\d.,]*", re.sub(NOT_RESULTS, "", text)), "a number that nothing here checks"
