"""A notebook's parameters. papermill passes `false` and `0,1` as text, and only warns of a misspelt name."""

import ast
import re
from collections.abc import Collection
from typing import Any

from IPython import get_ipython

from uvit.errors import UvitError, require, require_choice

TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def refuse_unknown(valid: Collection[str]) -> None:
    """Check the names in the cell that papermill injected, if there is one."""
    shell = get_ipython()
    for cell in shell.user_ns.get("In", ()) if shell else ():
        if cell.startswith("# Parameters\n"):
            for line in ast.parse(cell).body:
                name = ast.unparse(line.targets[0]) if isinstance(line, ast.Assign) else None
                known = ", ".join(valid) or "none"
                require(name in (None, *valid), f"There is no parameter {name!r}; the valid ones are {known}")


def names(value: Any) -> tuple[str, ...]:
    """From None, one value, a list, or text such as "a,b" and "['a', 'b']"."""
    if isinstance(value, str):
        value = [part.strip().strip("'\"") for part in re.sub(r"^[\[(](.*)[\])]$", r"\1", value.strip()).split(",")]
    items = value if isinstance(value, list | tuple | range) else [value]
    return tuple(dict.fromkeys(str(item) for item in items if item not in (None, "")))


def numbers(name: str, value: Any) -> tuple[int, ...]:
    words = [word for part in names(value) for word in part.split()]
    if not all(word.isdecimal() for word in words):
        raise UvitError(f"{name} is {value!r}; the valid values are whole numbers, such as 1 or 1,2")
    return tuple(dict.fromkeys(map(int, words)))


def flag(name: str, value: Any) -> bool:
    require_choice(name, str(value).lower(), TRUTH)
    return TRUTH[str(value).lower()]
