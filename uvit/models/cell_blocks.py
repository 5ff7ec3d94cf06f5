"""A block given as a class. One that a notebook's cell defines is written out as a module, with all that it uses.

Other processes can then import it, and an edit makes a new job, as it does for a block in a file.
"""

import ast
import hashlib
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from uvit.models.user_blocks import BlockName, cells_folder, import_block, parse_name
from uvit.system.errors import UvitError, require
from uvit.system.storage import write_atomically

Definition = ast.ClassDef | ast.FunctionDef
Block = str | type | partial


def name_of(block: Block) -> str:
    """The name under which a class, or a `functools.partial` of one, can be imported. A name stays as it is."""
    if isinstance(block, str):
        return block
    kind, arguments = (block.func, block.keywords) if isinstance(block, partial) else (block, {})
    require(
        isinstance(kind, type) and not getattr(block, "args", ()),
        f"A block is a name, a class, or a functools.partial of a class with keywords, not a {type(block).__name__}",
    )
    require("." not in kind.__qualname__, f"Define {kind.__name__} at the top level of a cell or a file")
    module = _write_module(kind) if kind.__module__ == "__main__" else kind.__module__
    return str(parse_name(str(BlockName(module, kind.__name__, arguments))))


def _write_module(block: Any) -> str:
    statements: dict[str, str] = {}
    _add(block.__name__, block, statements)
    source = "\n\n".join(["from __future__ import annotations", *statements.values()]).encode() + b"\n"
    module = f"cell_{hashlib.sha256(source).hexdigest()[:10]}"
    path = cells_folder() / f"{module}.py"
    if not (path.is_file() and path.read_bytes() == source):
        write_atomically(path, source)
    require(
        _settings(import_block(f"{module}:{block.__name__}")[1], module) == _settings(block, "__main__"),
        f"{block.__name__} is no longer what its cell would make of it. Run that cell again, and give values that "
        f"vary as arguments: functools.partial({block.__name__}, name=value).",
    )
    return module


def _add(name: str, value: Any, statements: dict[str, str]) -> None:
    """Add the statement that gives `name` this value, after those that it needs."""
    if name in statements:
        return
    statements[name] = ""  # a definition may use its own name
    home, own_name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if isinstance(value, ModuleType):
        statement = f"import {own_name} as {name}"
    elif _is_literal(value):
        statement = f"{name} = {value!r}"
    elif home == "__main__" and isinstance(value, type | FunctionType) and own_name != name and own_name.isidentifier():
        _add(own_name, value, statements)
        statement = f"{name} = {own_name}"
    elif home == "__main__" and isinstance(value, type | FunctionType) and own_name == name:
        statement = ast.unparse(_definition(value))
        namespace = vars(sys.modules["__main__"])
        for used in sorted(set(_globals(symtable.symtable(statement, name, "exec"))) & namespace.keys()):
            _add(used, namespace[used], statements)
    elif home and own_name and getattr(sys.modules.get(home), own_name, None) is value:
        statement = f"from {home} import {own_name} as {name}"
    else:
        raise UvitError(
            f"The block uses {name}, a {type(value).__name__} from outside its class. A block in a cell can use "
            "imports, classes, functions made by def, and plain values. Make this one inside the class."
        )
    del statements[name]
    statements[name] = statement


def _is_literal(value: Any) -> bool:
    """A set is left out, since it has no fixed spelling."""
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    if type(value) is dict:
        return _is_literal(list(value.items()))
    return value is None or (type(value) in (bool, int, float, str) and repr(value) not in ("inf", "-inf", "nan"))


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    for inner in table.get_children():
        yield from _globals(inner)


def _functions(value: Any) -> list[FunctionType]:
    members = vars(value).values() if isinstance(value, type) else [value]
    kinds: Any = FunctionType | staticmethod | classmethod
    found = [inspect.unwrap(each) for each in members if isinstance(each, kinds)]
    return [each for each in found if getattr(each, "__qualname__", "").partition(".")[0] == value.__name__]


def _definition(value: Any) -> Definition:
    """In the cell that its code came from; for a class with no method, in the latest cell that defines its name."""
    main = sys.modules["__main__"]
    codes = [function.__code__ for function in _functions(value)]
    places = [("".join(linecache.getlines(code.co_filename)), code.co_firstlineno) for code in codes]
    if not any(source for source, _ in places):
        cells = getattr(main, "_ih", None) or ["".join(linecache.getlines(getattr(main, "__file__", "")))]
        places = [(cell, 0) for cell in reversed(cells)]
    for source, line in places:
        try:
            body = ast.parse(source).body
        except SyntaxError:  # a cell that never ran
            continue
        for node in reversed(body):
            if isinstance(node, Definition) and node.name == value.__name__:
                first = min(each.lineno for each in (node, *node.decorator_list))
                if not line or first <= line <= (node.end_lineno or first):
                    return node
    raise UvitError(f"The source of {value.__name__} was not found. Define it at the top level of a cell or a file.")


def _settings(block: type, module: str) -> list[Any]:
    """What Python fixed when it made the class and its parents, and what has been set on them since."""

    def plain(value: Any) -> Any:
        if isinstance(value, FunctionType):
            defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            return value.__qualname__, value.__code__.co_varnames, [plain(each) for each in defaults]
        return value if _is_literal(value) else getattr(value, "__name__", type(value).__name__)

    def members(kind: type) -> dict[str, Any]:
        own = {name: each for name, each in vars(kind).items() if callable(each) or not name.startswith("__")}
        return {name: plain(each) for name, each in own.items()}

    return [members(kind) if kind.__module__ == module else kind.__qualname__ for kind in block.__mro__]
