import copy
import platform
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import SMALL, scrambled
from torch import nn

import uvit
from uvit.models.architectures import ARCHITECTURES, Transformer
from uvit.models.dropout import set_dropout
from uvit.system.errors import UvitError
from uvit.training import cpu
from uvit.training.fast_model import fast_model
from uvit.training.machine import Machine, Runtime

UNKNOWN_BLOCK = "timm.models.vision_transformer:ResPostBlock"


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """As `uvit run` trains, and as attention through numpy needs."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def outputs_and_gradients(model, images):
    logits = model(images)
    return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("arch", [*ARCHITECTURES, UNKNOWN_BLOCK])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_fast_model_has_the_plain_outputs_and_gradients(arch, checkpointing):
    model, images = scrambled(uvit.create_model(arch, **SMALL)), torch.randn(3, 3, 16, 16).double()
    plain = outputs_and_gradients(model, images)
    model.set_grad_checkpointing(checkpointing)
    rows = []
    model.norm.register_forward_hook(lambda _, args, output: rows.append(output.shape[1]))
    torch.testing.assert_close(outputs_and_gradients(fast_model(model, Machine(Runtime())), images), plain)
    assert rows == [17 if arch == UNKNOWN_BLOCK else 1], "only a block that we know may skip the other tokens"


def test_the_fast_model_leaves_the_plain_one_as_it_was():
    model, images = uvit.create_model("vit", **SMALL).eval(), torch.randn(3, 3, 16, 16)
    before = repr(model), model(images)
    fast_model(model, Machine(Runtime()))(images)
    assert repr(model) == before[0] and torch.equal(model(images), before[1])


def test_gradient_checkpointing_repeats_the_dropout_of_the_first_pass():
    model, images = scrambled(uvit.create_model("vit", **SMALL)), torch.randn(3, 3, 16, 16).double()
    set_dropout(model, 0.3)
    found = []
    for checkpointing in (False, True):
        model.set_grad_checkpointing(checkpointing)
        torch.manual_seed(0)
        found.append(outputs_and_gradients(fast_model(model, Machine(Runtime())), images))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"scale": 0.7}, {"attn_mask": torch.ones(5, 5, dtype=torch.bool).triu()}]
)
def test_attention_is_torchs(options):
    parts = [torch.randn(2, 3, 5, width).double().requires_grad_() for width in (4, 4, 7)]
    ours, theirs = (each(*parts, **options) for each in (cpu.attention, F.scaled_dot_product_attention))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), parts) for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("shapes", "threads", "through_numpy"),
    [
        ([(2, 3, 17, 10)] * 3, 1, True),
        ([(2, 3, 1, 4), (2, 3, 5, 4), (2, 3, 5, 7)], 1, True),
        ([(1, 1, 1, 1)] * 3, 1, True),
        ([(2, 3, 17, 10)] * 3, 2, False),
        ([(1, 2, 130, 16)] * 3, 1, False),
        ([(2, 3, 5, 4), (1, 1, 5, 4), (1, 1, 5, 4)], 1, False),
        ([(2, 5, 4)] * 3, 1, False),
    ],
)
@pytest.mark.parametrize("spread", [1, 100])
def test_attention_of_any_shape_and_sharpness_is_torchs(shapes, threads, through_numpy, spread):
    torch.set_num_threads(threads)
    parts = [(spread * torch.randn(shape)).double().requires_grad_() for shape in shapes]
    ours, theirs = (each(*parts) for each in (cpu.attention, F.scaled_dot_product_attention))
    assert (ours.grad_fn.name() == "ShortAttentionBackward") == through_numpy
    torch.testing.assert_close(ours, theirs)
    for gradient in (torch.randn_like(ours), torch.ones(()).double().expand_as(ours)):
        found = (torch.autograd.grad(each, parts, gradient, retain_graph=True) for each in (ours, theirs))
        torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("error")
def test_attention_that_overflows_is_not_finite_and_warns_of_nothing():
    x = torch.full((1, 1, 3, 2), 1e30, requires_grad=True)
    assert torch.autograd.grad(cpu.attention(x, x, x).sum(), x)[0].isnan().all()


@pytest.mark.parametrize("dim", [0, -2])
def test_unbind_is_torchs_even_with_a_part_unused(dim):
    whole = torch.randn(2, 5, 3, 4, requires_grad=True).permute(2, 0, 3, 1)
    ours, theirs = cpu.unbind(whole, dim), whole.unbind(dim)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad((parts[0] * parts[2].sin()).sum(), whole)[0] for parts in (ours, theirs)]
    torch.testing.assert_close(*gradients)
    assert gradients[0].stride() == whole.stride()


def test_a_block_may_use_torch_func():
    def loss(x, attention, unbind):
        return attention(*unbind(x)).square().sum()

    x, gradient = torch.randn(3, 2, 2, 5, 4), torch.func.grad(loss)
    plain = gradient(x, F.scaled_dot_product_attention, torch.unbind)
    torch.testing.assert_close(gradient(x, cpu.attention, cpu.unbind), plain)


def test_cheap_dropout_is_dropout():
    layer, x = partial(cpu.dropout, p=0.1), torch.ones(1000, 1001, requires_grad=True)
    torch.manual_seed(3)
    y = layer(x)
    dropped = (y == 0).double()
    assert dropped.mean() == pytest.approx(0.1, abs=0.0012)
    assert y.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    for lag in (1, 2, 3, 4):
        assert (dropped[:, lag:] * dropped[:, :-lag]).mean() == pytest.approx(0.01, abs=0.0005)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(layer(x), y)
    torch.manual_seed(3)
    assert torch.equal(layer(x), y)
    assert torch.equal(layer(x, training=False), x)


def test_dropout_spares_attention_weights_and_hidden_units():
    model = uvit.create_model("vit", **SMALL | {"depth": 1}, pre_logits=True)
    set_dropout(model, 0.1)
    active = [name for name, module in model.named_modules() if isinstance(module, nn.Dropout) and module.p]
    assert active == ["pos_drop", "blocks.0.attn.proj_drop", "blocks.0.mlp.drop2"]


@pytest.mark.parametrize("flags", [{"arch": "uvit"}, {"arch": "vit"}, {"arch": "vit", "qkv_bias": False}])
def test_onednn_gives_the_plain_outputs_and_gradients(monkeypatch, flags):
    monkeypatch.setattr(cpu, "mkl_is_slow", lambda name: True)
    monkeypatch.setattr(cpu, "FEWEST_ONEDNN_PRODUCTS", 1)
    plain, images = uvit.create_model(**flags, depth=3, num_heads=2, embed_dim=24), torch.randn(5, 3, 32, 32)
    fast = fast_model(copy.deepcopy(plain), Machine(Runtime()))
    torch.testing.assert_close(*(outputs_and_gradients(model, images) for model in (plain, fast)))


@pytest.mark.parametrize("arch", ["uvit", "xvit", "vit"])
def test_bf16_on_a_cpu_follows_fp32(arch):
    """Weights large enough for attention to be far from uniform, so that a wrong scale or axis would show."""
    torch.manual_seed(0)
    model = Transformer(arch, img_size=16, patch_size=4, embed_dim=32, depth=3, num_heads=2, num_classes=5).train()
    for block in model.blocks:
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.2)
        torch.nn.init.normal_(block.attn.proj.weight, std=0.1)
    images, outcomes = torch.randn(8, 3, 16, 16), []
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            logits = fast_model(model, Machine(Runtime()))(images).float()
        gradients = torch.autograd.grad(logits.square().sum(), [block.attn.qkv.weight for block in model.blocks])
        outcomes.append([logits.detach(), *gradients])
    for exact, rounded in zip(*outcomes, strict=True):
        assert 0 < (rounded - exact).norm() / exact.norm() < 0.05


def test_compiled_dropout_draws_a_new_mask_for_each_use_and_keeps_it_for_the_gradient():
    dropout = partial(cpu.dropout, p=0.25)
    twice = torch.compile(lambda x: torch.stack([dropout(x), dropout(x)]), backend="aot_eager", fullgraph=True)
    ones = torch.ones(40_001, requires_grad=True)
    torch.manual_seed(0)
    first, second = twice(ones), twice(ones)
    kept = torch.cat([first, second]).detach() > 0
    assert kept.float().mean(1).tolist() == pytest.approx([0.75] * 4, abs=0.01)
    assert (torch.corrcoef(kept.float()) - torch.eye(4)).abs().max() < 0.02
    torch.testing.assert_close(torch.autograd.grad(first.sum(), ones)[0], first.detach().sum(0))
    torch.manual_seed(0)
    assert torch.equal(twice(ones), first)


def test_a_shape_is_compiled_once_whatever_torchs_limit(monkeypatch):
    graphs = []
    without_code = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    monkeypatch.setattr(torch, "compile", without_code)
    monkeypatch.setattr(torch._dynamo.config, "cache_size_limit", 1)
    counts = []
    for dim in (8, 16, 8):
        model, images = scrambled(uvit.create_model("uvit", **SMALL | {"embed_dim": dim})), torch.randn(2, 3, 16, 16)
        compiled = fast_model(model, Machine(Runtime(compile=True)))
        torch.testing.assert_close(compiled(images.double()), model(images.double()))
        counts.append(len(graphs))
    assert counts == [2, 4, 4], "the last block, and one for all the others"


def test_compiling_without_a_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UvitError, match=r"--compile needs a C\+\+ compiler. Install g\+\+"):
        fast_model(uvit.create_model("uvit", **SMALL), Machine(Runtime(compile=True)))


@pytest.mark.parametrize(
    ("name", "capability", "switched"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel(R) Xeon(R)", "AVX512", False)],
)
def test_onednn_is_chosen_only_where_it_pays(monkeypatch, name, capability, switched):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert cpu.mkl_is_slow(name) == switched


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_memory_is_used_again_without_page_faults():
    resource = pytest.importorskip("resource")
    fast_model(uvit.create_model("uvit", **SMALL), Machine(Runtime()))
    faults = []
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert len([np.ones(2**20, np.uint8) for _ in range(128)]) == 128
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    assert faults[-1] < 1000, "of 32,768 pages"
