"""Comparisons as a researcher asks for them: the search, matching, the table, and blocks from a notebook's cells."""

import json
import math
import re
import statistics
from dataclasses import replace

import nbformat
import papermill
import pytest
import torch
from harness import finish, put, saved_rows, start
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import uvit
from uvit.experiments.committed import _belongs
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection, named
from uvit.report import parameters
from uvit.runs.comparison import known_jobs
from uvit.runs.job import describe
from uvit.runs.records import Record
from uvit.runs.workspace import Workspace
from uvit.system.errors import UvitError


def compared(*archs, budget="laptop", **chosen):
    return entries("compare", Selection(BUDGETS[budget], Workspace(), archs=archs, **chosen))


def made_up_score(job):
    """uViT wins under AdamW and ViT under Muon. Each model has a best rate and a best decay of its own."""
    rate, decay = {"vit": (1.6e-2, 0.1), "uvit": (4e-3, 0.03)}[job.model.arch]
    wins = (job.model.arch == "vit") == (job.recipe.optimizer == "muon")
    miss = abs(math.log2(job.recipe.lr / rate)) + abs(math.log(job.recipe.weight_decay / decay))
    return 50 + 5 * wins - miss + job.seed * (1 + wins)


def record_all(listed):
    workspace = Workspace()
    while jobs := [job for job in known_jobs(listed, workspace.find) if not workspace.find(job)]:
        for job in jobs:
            facts = workspace.facts(job)
            run = {"finished": "2030", "precision": "fp32", "seconds": 10 + 10 * job.seed**2, "hardware": "a CPU"}
            name = workspace.results.free_name(job, facts["fingerprint"])
            metrics = {"top1": made_up_score(job), "loss": 100 - made_up_score(job)}
            record = Record(id=job.id, name=name, job=describe(job), data=facts, run=run, metrics=metrics)
            workspace.results.write(record, published=False)


def test_one_table_for_two_optimisers_two_sizes_and_two_settings(tmp_path):
    asked = {"tune": ("lr", "weight-decay"), "seeds": (0, 1, 2)}
    sections = {"optimizers": ("adamw", "muon"), "scales": ("base", "large"), "changes": {"init": "fan_in"}}
    record_all(compared("vit", "uvit", budget="demo", **asked, **sections))
    models = {"ViT": "vit", r"50% \mine & $x_1": "uvit"}
    rows = uvit.compare(
        models, budget="demo", optimizer=["adamw", "muon"], scale="base,large", init="fan_in", out=tmp_path, **asked
    )

    assert list(zip(rows.optimizer, rows.scale, rows.model, strict=True)) == [
        (optimizer, scale, name) for optimizer in ("adamw", "muon") for scale in ("base", "large") for name in models
    ]
    assert list(zip(rows.lr, rows.weight_decay, strict=True)) == [(1.6e-2, 0.1), (4e-3, 0.03)] * 4
    records = uvit.records()
    assert (
        set(records.dropna(subset="holdout").groupby(["arch", "optimizer", "dim"]).size()) == set(rows.trials) == {11}
    )
    assert rows.top1.tolist() == [51, 57] * 2 + [57, 51] * 2 and rows.lead[1::2].tolist() == [6, 6, -6, -6]
    assert rows.top1_sd[1] == statistics.stdev([55, 57, 59]) and set(rows.seconds) == {20}

    path = min(tmp_path.glob("compare_digits_demo_adamw_muon_*.tex"))
    latex = path.read_text("utf-8")
    assert rf"\label{{tab:{path.stem}}}" in latex
    titles = ["AdamW, base size", "AdamW, large size", "Muon, base size", "Muon, large size"]
    assert re.findall(r"\\textit\{(.*?)\}", latex) == titles
    winners = [line.split(" & ")[0] for line in latex.splitlines() if r"\textbf{57.00 $\pm$ 2.00}" in line]
    assert winners == [r"50\% \textbackslash{}mine \& \$x\_1"] * 2 + ["ViT"] * 2 and latex.count(r"\textbf") == 4
    caption = next(line for line in latex.splitlines() if line.startswith(r"\caption"))
    for words in (
        "Digits",
        "12 epochs",
        "AdamW or Muon",
        r"init=fan\_in",
        "rate and weight decay: 11 trials",
        "3 seeds",
    ):
        assert words in caption
    assert [row["Weight decay"] for row in saved_rows(path.stem, tmp_path)] == ["0.1", "0.03"] * 4


def test_on_text_the_lowest_loss_wins_and_a_warm_up_in_steps_can_be_tuned_in_epochs(tmp_path):
    record_all(compared("vit", "uvit", budget="demo", datasets=("sums",), tune=("warmup-epochs=1,2",)))
    rows = uvit.compare(["vit", "uvit"], dataset="sums", tune={"warmup_epochs": [1, 2]}, out=tmp_path)
    assert rows.lr.tolist() == [1.6e-2, 4e-3] and rows.seeds.tolist() == [2, 2]
    assert rows.lead[1] == pytest.approx(rows.loss[0] - rows.loss[1]) and rows.lead[1] > 0
    assert re.findall(r"^(\w+) &.*\\textbf", min(tmp_path.glob("*.tex")).read_text("utf-8"), re.MULTILINE) == ["uViT"]


def test_a_wider_search_begins_with_the_trials_of_the_learning_rate_alone():
    (alone,), (wider,) = (compared("uvit", tune=tune) for tune in ((), ("weight-decay", "mixup=1,0")))
    trials, later = wider.jobs(lambda job: None)
    assert trials == alone.jobs(lambda job: None)[0]
    assert len(set(later) - set(trials)) == wider.trials - len(trials) + len(wider.seeds)
    (final, *_) = wider.finals({"lr": 1e-3, "weight_decay": 0.3, "mixup": 1.0})
    assert final.recipe.augmentation.mixup == 1 and _belongs(final, wider) and not _belongs(final, alone)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"tune": ("wd",)}, "valid values are lr, weight_decay"),
        ({"tune": ("mixup",)}, "Give the values of mixup"),
        ({"tune": ("dropout=0.1",)}, "at least two"),
        ({"tune": ("dropout=0,x",)}, "must be numbers"),
        ({"tune": ("dropout=0,2",)}, "dropout must be from"),
        ({"tune": ("lr=0,1",)}, "lr must be positive"),
        ({"tune": ("weight-decay",), "trials": 5}, "starts with 6 trials"),
        ({"tune": ("mixup=0,1",), "datasets": ("sums",)}, "is text, and has no mixup"),
        ({"match": "size"}, "parameters, flops"),
        ({"optimizers": ("sgd",)}, "adamw, muon"),
        ({"changes": {"num_heads": 0}}, "heads must be from"),
        ({"changes": {"lr": 0.1}}, "is searched"),
        ({"changes": {"weight_decay": 0.1}, "tune": ("weight-decay",)}, "is searched"),
    ],
)
def test_a_bad_search_is_refused_before_any_training(chosen, message):
    with pytest.raises(UvitError, match=message):
        compared("vit", "uvit", **chosen)


def test_matching_flops():
    def flops(entry):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            entry.job.model.build(100)(torch.randn(1, 3, 32, 32))
        return counter.get_total_flops()

    many_tokens = {"changes": {"patch_size": 2}, "scales": ("large",)}  # where a wider model's attention costs more
    vit, by_parameters = map(flops, compared("vit", "uvit", **many_tokens))
    _, by_flops = map(flops, compared("vit", "uvit", match="flops", **many_tokens))
    assert by_parameters > 1.15 * vit and by_flops == pytest.approx(vit, rel=0.05)


@pytest.mark.parametrize("heads", [2, 5])
def test_depth_and_heads_apply_to_every_model(heads):
    copy = "uvit.models.attenfeed:UnifiedBlock"
    listed = compared("vit", "uvit", copy, scales=("large",), changes={"depth": 2, "num_heads": heads})
    vit, ours, theirs = (entry.job.model for entry in listed)
    assert {(model.depth, model.num_heads) for model in (vit, ours, theirs)} == {(2, heads)}
    assert abs(vit.embed_dim - 96) < heads and replace(theirs, arch="uvit", source=None) == ours
    sizes = [sum(map(torch.numel, model.build(100).parameters())) for model in (vit, ours)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)


def test_names_and_arguments_are_told_apart():
    words = ["vit", "m:B(a=1, b='=')", "Ours (e=2)=m:B(e=2)", "A=uvit", "vit"]
    assert named(words) == {"ViT": "vit", words[1]: words[1], "Ours (e=2)": "m:B(e=2)", "A": "uvit"}
    assert parameters.architectures("vit,A=m:B(a=(1, 2), b=3)") == {"ViT": "vit", "A": "m:B(a=(1, 2), b=3)"}
    assert parameters.tuned("lr,dropout=0,1e-1") == ("lr", "dropout=0,1e-1")
    assert parameters.tuned({"lr": None, "dropout": [0, 0.1]}) == ("lr", "dropout=0,0.1")
    with pytest.raises(UvitError, match="Two models are named 'ViT'"):
        named(["vit", "ViT=uvit"])


IMPORTS = """
import json
from functools import partial
import torch, torch.nn.functional as F
from torch import nn
import uvit
from uvit.models.cell_blocks import name_of
GAIN = 1
x = torch.ones(1)
def mix(x):
    return GAIN * x.mean(1, keepdim=True)
"""
CLASS = """
class Block(nn.Module):
    def __init__(self, dim, expand=GAIN):
        super().__init__()
        self.up, self.down = nn.Linear(dim, expand * dim), nn.Linear(expand * dim, dim)

    def forward(self, x):
        return x + mix(self.down(F.gelu(self.up(x))))
"""
COMPARE = """
rows = uvit.compare({"Mine": partial(Block, expand=2)}, budget="demo", epochs=1, seeds=0, trials=3, processes=1)
"""
REFUSED = """
def refusal(block):
    try:
        name_of(block)
    except ValueError as error:
        return str(error)
"""


def test_a_class_in_a_cell_is_compared_and_an_edit_makes_a_new_job(tmp_path):
    cells = [
        IMPORTS + REFUSED,
        CLASS,
        COMPARE + "found = {'rows': rows.model.tolist(), 'first': name_of(Block)}",
        "run = uvit.records().query('holdout.isna()').iloc[0]\n"
        "model = uvit.load_model(f'results/checkpoints/{run[\"name\"]}', arch=Block)\n"
        "found['expand'] = model.blocks[0].up.out_features / model.embed_dim",
        CLASS,
        "found['run again'] = name_of(Block); Old = Block",
        CLASS.replace("gelu", "relu"),
        "found['edited'], found['kept'] = name_of(Block), name_of(Old)",
        "def mix(x): return x",
        "found['helper edited'] = name_of(Block)",
        "class Child(Block):\n    scale = 2",
        "found['child'] = name_of(Child); Child.scale = 3; found['patched'] = refusal(Child)",
        "GAIN = 2; found['stale default'] = refusal(Block)",
        "GAIN = 1\ndef mix(y): return x * y",
        "found['tensor'] = refusal(Block); open('found.json', 'w').write(json.dumps(found))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    papermill.execute_notebook(tmp_path / "in.ipynb", None, kernel_name="python3", language="python", cwd=tmp_path)

    found = json.loads((tmp_path / "found.json").read_text())
    assert found["rows"] == ["Mine"] and found["expand"] == 2
    assert set(uvit.records().arch) == {f"{found['first']}(expand=2)"}
    assert found["first"] == found["run again"] == found["kept"] and found["child"].endswith(":Child")
    assert len({found[name] for name in ("first", "edited", "helper edited")}) == 3
    assert "Run that cell again" in found["patched"] and "Run that cell again" in found["stale default"]
    assert "uses x, a Tensor" in found["tensor"]


def test_a_script_needs_no_main_guard(tmp_path):
    script = put(tmp_path / "script.py", f"print('started'){IMPORTS}{CLASS}{COMPARE}print('seeds', rows.seeds[0])")
    output = finish(start(script, cwd=tmp_path))
    assert output.count("started") == 1 and "seeds 1" in output
