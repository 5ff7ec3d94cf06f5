"""Where things are: in the checkout when there is one, otherwise under the current folder."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parent if (PACKAGE.parent / "notebooks/table1.ipynb").is_file() else None
# A wheel carries the notebooks, the manual and reported.csv.
SOURCES = CHECKOUT or PACKAGE / "bundled"


def home() -> Path:
    return CHECKOUT or Path.cwd()


def _folder(given: str | Path | None, variable: str, default: str) -> Path:
    return Path(given or os.environ.get(variable) or home() / default).expanduser()


def data_dir(given: str | Path | None = None) -> Path:
    return _folder(given, "UVIT_DATA_DIR", "data")


def results_dir(given: str | Path | None = None) -> Path:
    return _folder(given, "UVIT_RESULTS_DIR", "results")


def cache_dir() -> Path:
    return Path(os.environ.get("UVIT_CACHE_DIR") or platformdirs.user_cache_dir("uvit")).expanduser()


def is_default_results(folder: Path) -> bool:
    return folder.resolve() == home() / "results"


def figures_dir(defaults: bool) -> Path:
    """Only a notebook run with its defaults may replace the committed tables and figures."""
    return _folder(None, "UVIT_FIGURES_DIR", "paper_figures" if defaults else "paper_figures/local")


def shown(path: Path) -> str:
    """`path` as messages give it: relative to the project where it lies inside."""
    absolute = path.absolute()
    return str(absolute.relative_to(home())) if absolute.is_relative_to(home()) else str(path)
