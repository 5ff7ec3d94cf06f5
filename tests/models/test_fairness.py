"""A user's block is started, regularised, sized and checked as ours are."""

import sys
from pathlib import Path

import pytest
import torch
from harness import asked, execute, tiny_job, trainer_for, weights
from torch import nn

import uvit
from uvit.cli.flags import TransferOptions
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS, SCALES
from uvit.experiments.selection import Selection
from uvit.models.spec import ModelSpec, count_macs, count_parameters
from uvit.runs.transfer import with_dropout
from uvit.runs.workspace import Workspace
from uvit.system.errors import UvitError

TIMMS = "timm.models.vision_transformer:"


@pytest.fixture(autouse=True)
def beside_the_blocks(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    monkeypatch.setattr(sys, "path", list(sys.path))


def spec(name, **settings):
    arch = f"sample_blocks:{name}" if name[0].isupper() else name
    return ModelSpec(arch, 2, 4, 96, **{"img_size": 8, "patch_size": 4} | settings)


def built(name, dropout=0.0, **settings):
    torch.manual_seed(0)
    return spec(name, **settings).build(5, dropout)


def laptop(arch, scale):
    return asked(budget="laptop", arch=arch, scale=scale).model


@pytest.mark.parametrize("settings", [{}, {"init": "fan_in"}, {"pre_logits": True}, {"context": 4}])
@pytest.mark.parametrize(("ours", "theirs"), [("uvit", "Plain"), ("vit", TIMMS + "Block")])
def test_a_block_that_sets_nothing_starts_exactly_as_ours(ours, theirs, settings):
    pairs = zip(built(ours, **settings).parameters(), built(theirs, **settings).parameters(), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("init", [None, "fan_in"])
@pytest.mark.parametrize("name", ["uvit", "vit", "TorchsOwn"])
def test_the_spread_of_the_starting_weights(name, init):
    model = built(name, init=init)
    for key, weight in model.blocks.named_parameters():
        if weight.ndim == 2:
            assert weight.std().item() == pytest.approx(weight.shape[1] ** -0.5 if init else 0.02, rel=0.05), key
        elif key.endswith("bias"):
            assert not weight.any(), key
    assert model.head.weight.std().item() == pytest.approx(0.02, rel=0.2)


@pytest.mark.parametrize("init", [None, "fan_in"])
@pytest.mark.parametrize("how", ["init", "data", "replaced", "method"])
def test_what_a_block_sets_for_itself_stays(how, init):
    for block in built(f"OwnStart(how={how!r})", init=init).blocks:
        assert not block.out.weight.any() and block.into.bias.tolist() == [3] * 96 + [0] * 192
        assert block.into.weight.std().item() == pytest.approx(96**-0.5 if init else 0.02, rel=0.05)


def test_a_copy_of_uvits_layer_trains_to_uvits_weights(tmp_path):
    for folder, arch in (("ours", "uvit"), ("theirs", "sample_blocks:Plain")):
        execute(tiny_job(arch=arch, depth=1, epochs=1, init="fan_in"), tmp_path / folder)
    theirs, ours = (weights(tmp_path / folder) for folder in ("theirs", "ours"))
    torch.testing.assert_close(theirs["blocks.0.out.weight"], ours["blocks.0.attn.proj.weight"], atol=1e-3, rtol=0)


def rates(module):
    return {name: layer.p for name, layer in module.named_modules() if isinstance(layer, nn.Dropout) and layer.p}


@pytest.mark.parametrize(
    ("arch", "places"),
    [
        ("vit", ["attn.proj_drop", "mlp.drop2"]),
        ("sample_blocks:Plain", ["noise"]),
        ("sample_blocks:WithFfn", ["noise", "ffn.drop2"]),
        (TIMMS + "ParallelScalingBlock", ["mlp_drop"]),
    ],
)
def test_the_recipes_dropout_reaches_a_block_under_any_name(arch, places, capsys):
    model = trainer_for(tiny_job(arch=arch, dropout=0.25)).model
    assert rates(model.blocks[1]) == dict.fromkeys(places, 0.25) and model.pos_drop.p == 0.25
    assert "no dropout" not in capsys.readouterr().out


def test_a_block_without_dropout_is_named_before_it_trains(capsys):
    trainer_for(tiny_job(arch="sample_blocks:Swallows", dropout=0.1))
    assert "sample_blocks:Swallows has no dropout" in capsys.readouterr().out


@pytest.mark.parametrize("scale", SCALES)
def test_the_same_block_gets_the_same_shape(scale):
    for ours, theirs in (
        ("uvit", "sample_blocks:Plain"),
        ("uvit", "sample_blocks:DeadWeight"),
        ("vit", TIMMS + "Block"),
    ):
        ours, theirs = laptop(ours, scale), laptop(theirs, scale)
        assert theirs.shape == ours.shape
        assert (count_parameters(theirs, 9), count_macs(theirs, 9)) == (count_parameters(ours, 9), count_macs(ours, 9))


def test_a_block_gets_the_nearest_width_that_it_can_run():
    assert [laptop("sample_blocks:InThrees", scale).shape for scale in SCALES] == ["6x4x36", "6x4x84", "6x4x168"]


@pytest.mark.parametrize("budget", ["demo", "laptop"])
def test_matching_keeps_the_heads_even_where_no_width_is_close(budget):
    chosen = Selection(BUDGETS[budget], Workspace(), ("small",), archs=("uvit", "vit", "vit-ffn2", "vit-ffn1"))
    assert [entry.job.model.num_heads for entry in entries("compare", chosen)] == [4] * 4


def test_flops_count_the_tokens_that_a_block_routes():
    layers, tokens, width = 2, 2, 96
    more = count_macs(spec("Expert"), 5) - count_macs(spec("uvit"), 5)
    assert more == layers * tokens * width**2


@pytest.mark.parametrize("at", [0, 7, 14])
def test_a_leak_that_training_opens_leaves_no_record(at):
    job = tiny_job(arch=f"sample_blocks:Peeks(at={at})", dataset="sums", depth=1, epochs=1)
    trainer_for(job)
    with pytest.raises(UvitError, match="see later ones"):
        execute(job)
    assert not Workspace().results.paths()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Narrows", {}, r"input's shape, \(\d+, 17, 16\), and returned \(\d+, 17, 15\)"),
        ("ReturnsTwo", {}, "returned a tuple"),
        ("OtherNames", {}, "needs a value for 'd_model'.*`dim`"),
        ("Misspells", {}, r"sample_blocks.py:\d+: AttributeError.*nrom"),
        ("Plain", {"mlp_ratio": 2}, "sets mlp_ratio"),
        ("Plain", {"recipe": "deit", "dataset": "shapes", "img_size": 16}, "sets drop_path"),
        ("Swallows", {"qk_norm": True}, "sets qk_norm"),
        ("Swallows(expnad=2)", {}, "ignores its argument 'expnad'"),
        ("Plain(expnad=2)", {}, "'expnad', which its __init__ does not take"),
    ],
)
def test_a_slip_gets_one_error_that_names_it(name, settings, message):
    with pytest.raises(UvitError, match=message):
        trainer_for(tiny_job(arch=f"sample_blocks:{name}", **settings))


def test_a_block_may_hand_its_keywords_on():
    inner = built("Wrapper(init_values=0.5)", qk_norm=True, mlp_ratio=2).blocks[0].inner
    assert isinstance(inner.attn.q_norm, nn.LayerNorm) and inner.mlp.fc1.out_features == 192
    assert inner.ls1.gamma.unique() == 0.5


@pytest.mark.parametrize(
    "arguments",
    ["(gain=print(1))", "(2)", "(gain=x)", "(**{})", "(gain=1)(tags=2)", "(gain=1, gain=2)", "(dim=8)", "("],
)
def test_arguments_are_literal_keywords(arguments, capsys):
    with pytest.raises(UvitError):
        spec(f"Placed{arguments}")
    assert not capsys.readouterr().out


def test_arguments_are_part_of_the_job_and_of_its_weights():
    names = ['Placed(tags=("a", 1),gain=2)', "Placed( gain=2, tags=('a',1) )", "Placed(gain=3, tags=('a', 1))"]
    first, respelt, other = (tiny_job(arch=f"sample_blocks:{name}", epochs=1) for name in names)
    assert first.id == respelt.id != other.id
    path = Workspace().results.weights(execute(first))
    for arch in ("sample_blocks:Placed", f"sample_blocks:{names[0]}"):
        assert [block.told for block in uvit.load_model(path, arch).blocks] == [
            (0, 2, 2, ("a", 1)),
            (1, 2, 2, ("a", 1)),
        ]
    with pytest.raises(UvitError, match="These weights are of"):
        uvit.load_model(path, other.model.arch)

    model = uvit.load_model(path, "sample_blocks:Placed")
    before = model.blocks[1].out.weight.clone()
    assert rates(with_dropout(model, 0.2).blocks[1]) == {"noise": 0.2} and torch.equal(
        model.blocks[1].out.weight, before
    )
    probe = execute(asked(TransferOptions, weights=str(path), arch="sample_blocks:Placed", epochs=1, rates=(0.1,)))
    assert uvit.load_model(Workspace().results.weights(probe), "sample_blocks:Placed").blocks[0].told[2] == 2
