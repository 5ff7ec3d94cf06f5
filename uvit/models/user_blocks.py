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

from torch import nn

from uvit.models.architectures import ARCHITECTURES
from uvit.system.errors import UvitError, require

# Records name these by version.
LIBRARIES = ("uvit", "timm", "torch", "torchvision", "__main__", *sys.stdlib_module_names)
_imported: dict[str, tuple[str, type[nn.Module]]] = {}


def _file(module: str) -> Path | None:
    """Where a module's source lies, found without running any of it."""
    top, *rest = module.split(".")
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or (None if top in sys.modules else find_spec(top))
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
    named = re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", arch)
    if named is None or named[1] == "__main__":
        raise UvitError(f"arch is {arch!r}; the valid values are {', '.join(ARCHITECTURES)} and module:Class")
    try:
        importlib.invalidate_caches()
        files = _own_files(named[1])
        require(files, f"Could not import {arch}: no such module is installed or lies in {os.getcwd()}")
        sources = (path.read_bytes().replace(b"\r\n", b"\n") for _, path in sorted(files.items()))
        digest = hashlib.sha256(b"\0".join(sources)).hexdigest()
        if _imported.get(arch, [None])[0] != digest:
            _imported[arch] = digest, getattr(_import_afresh(named[1], files), named[2])
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UvitError(f"Could not import {arch}, installed or from {os.getcwd()}: {error}") from error
    block = _imported[arch][1]
    require(isinstance(block, type) and issubclass(block, nn.Module), f"{arch} is not a subclass of torch.nn.Module")
    return digest, block


def _import_afresh(module: str, files: dict[str, Path]) -> object:
    for name, path in files.items():
        if name.partition(".")[0] not in LIBRARIES:
            sys.modules.pop(name, None)
            with suppress(OSError):  # bytecode outlives an edit that keeps the file's size and second
                os.unlink(cache_from_source(path))
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for what the block imports later
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(os.getcwd())
