import re
import subprocess
import sys

import pytest
from harness import ROOT

import uvit
from uvit.cli.commands import COMMANDS

REGISTERED = "import timm; assert timm.is_model('uvit_small_patch16_224')"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True)


def test_help_lists_every_command_without_importing_torch():
    finished = python("-X", "importtime", "-m", "uvit.cli", "--help")
    assert re.findall(r"(?m)^  (\w+) ", finished.stdout) == list(COMMANDS)
    assert "uvit.cli" in finished.stderr and "torch" not in finished.stderr


@pytest.mark.parametrize(
    "first",
    [
        "import timm, uvit",
        "import importlib.util, uvit; importlib.util.find_spec('timm'); from timm.layers import Mlp",
        "from uvit import AttenFeed",
    ],
)
def test_timm_knows_our_models_whatever_is_imported_first(first):
    assert not python("-c", f"{first}; {REGISTERED}").stderr


def test_every_public_name_is_there():
    assert all(getattr(uvit, name).__name__ == name and name in dir(uvit) for name in uvit.__all__)
    assert not hasattr(uvit, "no_such_name")
