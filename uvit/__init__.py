"""AttenFeed and uViT: a Vision Transformer whose attention and feed-forward layers are one module.

torch and timm take seconds to import, so each name here is imported when it is first used.
"""

from importlib import import_module
from typing import Any

import wrapt

_MODULES = {
    "AttenFeed": "uvit.models.attenfeed",
    "classify": "uvit.analysis.predict",
    "cls_attention": "uvit.analysis.attention",
    "compare": "uvit.report.compare",
    "create_model": "uvit.models.registry",
    "load_model": "uvit.models.weights",
    "normalized_rank": "uvit.analysis.rank",
    "records": "uvit.runs.frame",
    "segmentation_scores": "uvit.analysis.segmentation",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'uvit' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]


# timm learns our models' names now if it is imported already, and else as soon as it is.
wrapt.register_post_import_hook(lambda _: import_module("uvit.models.registry"), "timm")
