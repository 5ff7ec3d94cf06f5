"""Running this checkout's code, or another's, in a process of its own."""

import os
from pathlib import Path

THIS = Path(__file__).resolve().parents[1]


def contenders(other: Path | None) -> dict[str, Path]:
    if other is None:
        return {"ours": THIS}
    if not (other / "uvit/pretrain.py").is_file():
        raise SystemExit(f"error: {other} is no checkout of uvit")
    return {"other": other.resolve(), "ours": THIS}


def environment(checkout: Path, data_dir: Path, scratch: Path) -> dict[str, str]:
    """Whatever the process caches or draws goes to `scratch`."""
    own = {"UVIT_DATA_DIR": data_dir.resolve(), "UVIT_CACHE_DIR": scratch / "cache", "UVIT_FIGURES_DIR": scratch}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("UVIT_")}
    return inherited | {name: str(path) for name, path in own.items()} | {"PYTHONPATH": str(checkout)}
