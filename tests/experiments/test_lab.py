import pytest
import torch
from harness import scrambled

import uvit
from uvit.experiments import lab
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.models.spec import ModelSpec, count_macs, count_parameters, trial
from uvit.runs.workspace import Workspace


def test_every_entrant_has_the_size_the_recipe_and_the_search_of_the_vit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the blocks are found from any folder
    entries = list(lab.leaderboard(Selection(BUDGETS["laptop"], Workspace())))
    vits = {(entry.method, entry.group): entry for entry in entries if entry.model == "ViT"}
    assert {entry.model for entry in entries} == {"ViT", "uViT", *lab.entrants()}
    for entry in entries:
        vit = vits[entry.method, entry.group]
        assert (entry.job.recipe, entry.rates, entry.seeds) == (vit.job.recipe, vit.rates, vit.seeds)
        ours, theirs = entry.job.model, vit.job.model
        assert count_parameters(ours, 100) == pytest.approx(count_parameters(theirs, 100), rel=0.05), entry.model
        assert count_macs(ours, 100) < 1.07 * count_macs(theirs, 100), entry.model
        assert not ours.source or trial(ours, 100).has_dropout, entry.model


def test_the_search_has_at_most_30_runs_and_never_sees_the_test_set():
    jobs = [entry.job for entry in lab.block_search(Selection(BUDGETS["laptop"], Workspace()))]
    assert 0 < len(jobs) <= 30 and all(job.holdout for job in jobs)


@pytest.mark.parametrize(
    "block", ["swiglu:Block", "parallel:Block", "gau:Block", "hybrid:Block", "wide:Block(window=3)"]
)
def test_on_text_an_entrant_does_not_see_ahead(block):
    model = scrambled(ModelSpec(f"notebooks.blocks.{block}", 2, 2, 16, context=12).build(7)).eval()
    text = torch.randint(7, (2, 12))
    changed = torch.cat([text[:, :8], (text[:, 8:] + 1) % 7], dim=1)
    torch.testing.assert_close(model(text)[:, :8], model(changed)[:, :8])
    assert not torch.allclose(model(text)[:, 8:], model(changed)[:, 8:])


def test_a_window_adds_each_neighbours_values_with_its_own_scale():
    block = scrambled(uvit.create_model("notebooks.blocks.wide:Block(window=3)", 1, 2, 8, 12, 4).blocks[0])
    values = torch.randn(2, 10, len(block.scales), dtype=torch.float64)
    expected = torch.zeros_like(values)
    expected[:, 0] = values[:, 0] * block.scales[:, 0, 1, 1]
    for patch in range(9):
        for other in range(9):
            down, right = other // 3 - patch // 3, other % 3 - patch % 3
            if max(abs(down), abs(right)) <= 1:
                expected[:, 1 + patch] += values[:, 1 + other] * block.scales[:, 0, 1 + down, 1 + right]
    torch.testing.assert_close(block.nearby(values, is_causal=False), expected)
