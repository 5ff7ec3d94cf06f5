"""A notebook opens with its answer in words, which new records could outdate. These hold each to the saved tables."""

import json

import pandas as pd
from harness import ROOT

import uvit


def says(name, *phrases):
    first = json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())["cells"][0]
    return all(phrase in " ".join("".join(first["source"]).split()) for phrase in phrases)


def table(name):
    return pd.read_csv(ROOT / f"paper_figures/{name}.csv", na_values=["not run"])


def leads(name, over="ViT"):
    return table(name).query("Model == 'uViT'").rename(columns={f"Lead over {over}": "lead"}).dropna(subset="lead")


def test_the_gelu():
    assert says("claims", "we get its numbers", "raises accuracy in every pair", "does not always raise the rank")
    assert says("table2", "more accurate in every pair") and says("table6", "more accurate in the pairs that we ran")
    both = pd.concat([table("table2"), table("table6")])
    assert (both["Top-1 measured"] - both["Top-1 reported"]).abs().max() < 2
    assert both["Lead over xViT"].min() > 0
    rank = table("table2")["Pre-head rank measured"].to_numpy()
    assert (rank[1::2] < rank[::2]).any()


def test_the_lead_over_vit():
    assert says("table5", "uViT leads at every scale", "on CIFAR-100 it stays level, and on Tiny-ImageNet it grows")
    scratch = leads("table5_laptop")
    cifar, tiny = (rows.lead.to_numpy() for _, rows in scratch.groupby("Data"))
    assert scratch.lead.min() > 0 and cifar.max() - cifar.min() < 1 and tiny[0] < tiny[1] < tiny[2]


def test_the_controls():
    assert says("controls", "stays ahead of its best rival", "reverses the lead in the larger pairs", "QK-norm cures")
    top1 = table("controls_laptop").set_index("Model")["Top-1"].dropna().sort_values()
    assert top1.index[-1] == "uViT" and top1.index[-2] != "ViT"
    assert (leads("muon_laptop").query("Method == 'Muon'")["95% high"] < 0).tolist() == [False, True, True]
    assert table("muon_laptop").sort_values("Top-1").Model.iloc[-1] == "ViT"


def test_transfer():
    assert says("table4", "uViT wins the linear probes", "neither model is clearly ahead")
    wins = leads("table4_laptop").groupby("Method").lead.agg(lambda lead: (lead > 0).mean())
    assert wins["Linear probe"] == 1 and 1 / 3 < wins["Fine-tuning"] < 2 / 3


def test_masks():
    assert says("table3", "uViT scores a little above ViT", "beats both", "neither beats calling every pixel")
    assert leads("table3_laptop").lead.between(0, 0.1).all()
    best = table("table3_laptop").pivot_table("mIoU", "Data", "Model", "max")
    assert len(best) == 2 and (best["Centred blob"] > best[["ViT", "uViT", "Public ViT-B/16"]].max(axis=1)).all()
    assert best.loc["ECSSD†", ["ViT", "uViT", "All background"]].idxmax() == "All background"


def test_text():
    assert says("text", "uViT's block has the higher loss at every size", "It does beat xViT")
    loss = table("text_laptop").pivot(index="Scale", columns="Model", values="Loss")
    assert ((loss.ViT < loss.uViT) & (loss.uViT < loss.xViT)).all()


def test_the_headline():
    assert says(
        "headline", "In our small pair", "no weight decay raises the lead by as much as a point", "both break down"
    )
    small = table("headline_decay_table").query("Scale == 'small'").set_index("Weight decay")
    assert len(small) == 5 and small.Lead.max() - small.Lead[0.001] < 1
    assert small.ViT.is_monotonic_decreasing and small.uViT.is_monotonic_decreasing and small.uViT.iloc[-1] < 3

    runs = uvit.records(ROOT / "results").query("kind == 'train' and clip_norm == 1 and dataset == 'cifar100'")
    runs = runs.query("decay_all == True and init.isna() and mixup == 0 and dim < 48")
    top1 = runs.pivot(index=["weight_decay", "seed"], columns="arch", values="top1")
    assert small.Lead.tolist() == (top1.uvit - top1.vit).groupby("weight_decay").mean().round(2).tolist()


def test_the_leaderboard():
    assert says("leaderboard", "no test scores yet", "over 3 points ahead", "passes uViT there, but not ViT")
    assert table("leaderboard_base")["Top-1"].isna().all()
    assert says("leaderboard", "survives every recipe") and table("leaderboard_recipe")["ViT's lead"].min() > 3

    search = table("leaderboard_search").set_index("Block")
    rivals = pd.Series({"AdamW, base": search["AdamW, base"]["uViT"], "Muon, large": search["Muon, large"]["ViT"]})
    ahead = search.drop(["ViT", "uViT"])[rivals.index] - rivals
    has_window = ahead.index.str.contains("window=3")
    assert ahead[has_window].min().min() > 3
    assert ahead[~has_window]["AdamW, base"].min() > 0 > ahead[~has_window]["Muon, large"].max()
