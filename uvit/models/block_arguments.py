"""Which keywords a user's block is made with: those in its name, and those of timm's that it takes."""

import inspect
from typing import Any

import torch
from torch import nn

from uvit.models.user_blocks import parse_name
from uvit.system.errors import require

# A block may go without one of these keywords only while the job leaves it at this value.
NEUTRAL = {"qk_norm": False, "mlp_ratio": 4.0, "drop_path": 0.0}


def _keywords(block: type[nn.Module]) -> tuple[set[str], bool]:
    """The keywords that the block names, its parents' included if it has **kwargs; and whether it takes any other."""
    names: set[str] = set()
    for parent in block.__mro__[: block.__mro__.index(nn.Module)]:
        if "__init__" in vars(parent):
            parameters = inspect.signature(parent.__init__).parameters.values()  # type: ignore[misc]
            names |= {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
            if all(each.kind != each.VAR_KEYWORD for each in parameters):
                return names, False
    return names, bool(names)


def _accepted(block: type[nn.Module], offered: dict[str, Any], num_layers: int) -> dict[str, Any]:
    names, takes_any = _keywords(block)
    place = {"layer_index": offered["depth"], "num_layers": num_layers}  # timm calls the index `depth`
    taken = {name: value for name, value in offered.items() if takes_any or name in names}
    return taken | {name: value for name, value in place.items() if name in names}


def make_block(arch: str, block: type[nn.Module], num_layers: int, strict: bool, /, **offered: Any) -> nn.Module:
    """One layer, from timm's keywords. If `strict`, refuse a block that would ignore a setting of the job."""
    own = parse_name(arch).arguments
    arguments = _accepted(block, offered, num_layers) | own
    names, takes_any = _keywords(block)
    signature = inspect.signature(block.__init__).parameters
    for name, parameter in list(signature.items())[1:]:
        is_needed = parameter.default is parameter.empty and name in names
        require(
            name in arguments or not is_needed,
            f"{arch} needs a value for {name!r}. A block is given its width as `dim` and its number of heads as "
            f"`num_heads`; give any other argument a default, or a value in the name: module:Block({name}=...)",
        )
    for name in own:
        require(takes_any or name in names, f"{arch} names the argument {name!r}, which its __init__ does not take")

    def has_an_effect(name: str) -> bool:
        """For a keyword that went into **kwargs, which may hand it on or drop it."""
        without = {key: value for key, value in arguments.items() if key != name}
        with torch.random.fork_rng(devices=[]):
            return name in arguments and repr(block(**without)) != repr(block(**arguments))

    for name in own if strict else ():
        require(name in names or has_an_effect(name), f"{arch} ignores its argument {name!r}. Name it in __init__.")
    for name, neutral in NEUTRAL.items() if strict else ():
        require(
            offered[name] == neutral or name in signature or has_an_effect(name),
            f"This job sets {name}, which {arch} would ignore. Its __init__ needs a {name} argument.",
        )
    return block(**arguments)
