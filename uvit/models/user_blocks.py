"""A user's own block, `module:Class`: the files that it is made of, and importing it as those files stand now."""

import ast
import hashlib
import importlib
import os
import re
import site
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from uvit.system import paths
from uvit.system.errors import UvitError, require

# Records name these by version.
LIBRARIES = ("uvit", "timm", "torch", "torchvision", "__main__", *sys.stdlib_module_names)
_imported: dict[tuple[str, str], tuple[str, type[nn.Module]]] = {}
# Raise it when a change in how blocks are built alters their results: every job of a user's block becomes a new one.
REVISION = b"2"


class BlockName(NamedTuple):
    module: str
    block: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        """One spelling for each block, whatever the order and spacing of its arguments."""
        arguments = ", ".join(f"{name}={value!r}" for name, value in sorted(self.arguments.items()))
        return f"{self.module}:{self.block}" + (f"({arguments})" if arguments else "")


def parse_name(arch: str) -> BlockName:
    """Read `module:Class` or `module:Class(name=literal, ...)`. Nothing in it is evaluated."""
    named = re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)(\(.*\))?", arch, re.DOTALL)
    if named is None or named[1] == "__main__":
        raise UvitError(f"arch is {arch!r}; valid values are uvit, xvit, vit, vit-gelu, uvit-after and module:Class")
    advice = f"The arguments in {arch!r} must be keywords with numbers, strings, booleans, None, or tuples or lists"
    try:
        call: Any = ast.parse(f"block{named[3] or '()'}", mode="eval").body
        is_plain = isinstance(call.func, ast.Name) and not call.args and all(each.arg for each in call.keywords)
        arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError) as error:
        raise UvitError(advice) from error
    # A set has no fixed spelling.
    require(is_plain and not any(isinstance(node, ast.Set) for node in ast.walk(call)), advice)
    require(len(arguments) == len(call.keywords), f"{arch!r} repeats an argument")
    require(not {"dim", "num_heads"} & set(arguments), f"Set the width and heads of {arch} with --dim and --heads")
    return BlockName(named[1], named[2], arguments)


def cells_folder() -> Path:
    """Holds the modules that were made of classes in a notebook's cells."""
    return paths.cache_dir().absolute() / "blocks"


def _our_folders() -> list[str]:
    return [str(paths.SOURCES), str(cells_folder())]  # the first holds notebooks/blocks


def _file(module: str) -> Path | None:
    """Where a module's source lies, found without running any of it."""
    top, *rest = module.split(".")
    folders = [os.getcwd(), *sys.path, *_our_folders()]
    spec = PathFinder.find_spec(top, folders) or (None if top in sys.modules else find_spec(top))
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _imports(module: str, path: Path) -> list[str]:
    """Every name that may be a module which the file imports, parent packages included."""
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    names = [module]
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{parent}.{alias.name}" for alias in node.names]
    return [name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)]


def _own_files(module: str) -> dict[str, Path]:
    """The module's file, and those of the user's other modules that it imports, however indirectly."""
    installed = *site.getsitepackages(), site.getusersitepackages()
    files = {}
    waiting = [module]
    for name in waiting:
        top = name.partition(".")[0]
        path = _file(name) if name == module or top not in LIBRARIES else None
        if path and (top == module.partition(".")[0] or not str(path).startswith(installed)):
            files[name] = path
            waiting += [other for other in dict.fromkeys(_imports(name, path)) if other not in waiting]
    return files


def import_block(arch: str) -> tuple[str, type[nn.Module]]:
    """The hash of the block's source, and its class. The module is installed, or lies in the current folder."""
    module, name, _ = parse_name(arch)
    try:
        importlib.invalidate_caches()
        files = _own_files(module)
        require(files, f"Could not import {arch}: no such module is installed or lies in {os.getcwd()}")
        sources = (path.read_bytes().replace(b"\r\n", b"\n") for _, path in sorted(files.items()))
        digest = hashlib.sha256(b"\0".join([REVISION, *sources])).hexdigest()
        if _imported.get((module, name), [None])[0] != digest:
            _imported[module, name] = digest, getattr(_import_afresh(module, files), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UvitError(f"Could not import {arch}, installed or from {os.getcwd()}: {error}") from error
    block = _imported[module, name][1]
    require(isinstance(block, type) and issubclass(block, nn.Module), f"{arch} is not a subclass of torch.nn.Module")
    return digest, block


def _import_afresh(module: str, files: dict[str, Path]) -> object:
    for name, path in files.items():
        if name.partition(".")[0] not in LIBRARIES:
            sys.modules.pop(name, None)
            with suppress(OSError):  # bytecode outlives an edit that keeps the file's size and second
                os.unlink(cache_from_source(path))
    # They stay, for what the block imports later.
    sys.path += [folder for folder in (os.getcwd(), *_our_folders()) if folder not in sys.path]
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(os.getcwd())
