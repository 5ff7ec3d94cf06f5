import os
import sys

import pytest
import timm
import torch
from harness import asked, examples, execute, put, tiny_job

import uvit
from uvit.cli.flags import SegmentOptions
from uvit.runs.workspace import Workspace
from uvit.system.errors import UvitError

DOCUMENTED = examples("docs/extending.md", "python")[0]
WITH_A_HELPER = """
from torch import nn

class Block(nn.Linear):
    def __init__(self, dim, **unused):
        super().__init__(dim, dim)

    def forward(self, x):
        from parts.gain import GAIN
        return GAIN * x
"""


@pytest.fixture(autouse=True)
def in_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


@pytest.mark.parametrize(("file", "old", "new"), [("parts/gain.py", "1", "2"), ("helped.py", "GAIN *", "2.00 *")])
def test_an_edit_in_the_same_process_makes_a_new_job_of_the_new_code(tmp_path, file, old, new):
    put(tmp_path / "helped.py", WITH_A_HELPER + f"# {file}\n")
    put(tmp_path / "parts/gain.py", "GAIN = 1\n")
    before, path, one = tiny_job(arch="helped:Block"), tmp_path / file, torch.ones(1)
    assert before.model.build(2).blocks[0](one) == 1
    stat = path.stat()
    put(path, path.read_text().replace(old, new))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = tiny_job(arch="helped:Block")
    assert after.id != before.id and after.model.build(2).blocks[0](one) == 2
    with pytest.raises(UvitError, match="has changed since this job was asked for"):
        execute(before)


def test_weights_import_a_block_only_when_the_caller_names_it(tmp_path):
    put(tmp_path / "named.py", DOCUMENTED)
    path = Workspace().results.weights(execute(tiny_job(arch="named:Block", dataset="shapes", epochs=1)))
    put(tmp_path / "named.py", DOCUMENTED + "\nopen('imported', 'w').close()\n")
    for load in (
        lambda: uvit.load_model(path),
        lambda: timm.create_model(f"local-dir:{path.parent}", pretrained=True),
        lambda: execute(asked(SegmentOptions, weights=str(path))),
    ):
        with pytest.raises(UvitError, match="If you trust that code, name it"):
            load()
    assert not (tmp_path / "imported").exists()
    assert uvit.load_model(path, arch="named:Block")(torch.randn(1, 3, 32, 32)).shape == (1, 4)
    assert execute(asked(SegmentOptions, weights=str(path), arch="named:Block")).metrics["evaluated"] == 100


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("is_causal=is_causal", "", "see later ones"),
        (", is_causal=False", "", "must take is_causal"),
        ("qk_norm", "normed", "needs a qk_norm"),
    ],
)
def test_on_text_a_block_must_be_causal_and_take_qk_norm(tmp_path, old, new, message):
    put(tmp_path / "texty.py", DOCUMENTED)
    assert execute(tiny_job(arch="texty:Block", dataset="sums", epochs=1, dim=16, scale="base")).status == "done"
    put(tmp_path / "texty.py", DOCUMENTED.replace(old, new))
    with pytest.raises(UvitError, match=message):
        execute(tiny_job(arch="texty:Block", dataset="sums"))
