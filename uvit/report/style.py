"""The look that all figures share, and their files."""

import contextlib
import io
import textwrap
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

from uvit.report import footnotes
from uvit.report.formats import Table
from uvit.system.storage import write_atomically

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"ViT": "#0072B2", "uViT": "#D55E00", "xViT": "#009E73"}
OTHERS = ("#000000", "#CC79A7", "#E69F00", "#56B4E9", "#999999")
MARKERS = {"ViT": "s", "uViT": "o", "xViT": "^"}
TEXT_WIDTH = 7.0  # inches
ROUNDING = 4  # of a colour's 255 levels
# Without a date or a version, so that the same records give the same bytes.
METADATA = {"pdf": {"CreationDate": None, "Creator": None, "Producer": None}, "png": {"Software": None}}


def use_style() -> None:
    mpl.rcParams.update(
        {
            "figure.figsize": (TEXT_WIDTH, 2.8),
            "figure.constrained_layout.use": True,
            "font.size": 8,
            "axes.titlesize": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.prop_cycle": cycler(color=OTHERS),
            "errorbar.capsize": 2,
            "legend.fontsize": 7,
            "legend.frameon": False,
            "lines.linewidth": 1.3,
            "lines.markersize": 4,
            "pdf.fonttype": 42,
        }
    )


def look(model: str) -> dict[str, str]:
    """A model's label, colour and marker. Others than our three take the next colour."""
    colour = {"color": COLOURS[model]} if model in COLOURS else {}
    return {"label": plain(model), "marker": MARKERS.get(model, "D")} | colour


def plain(text: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def _finish(figure: Figure, runs: pd.DataFrame | None) -> None:
    """Say "not run" in a panel that has nothing to show, and in a footer what the runs were made on."""
    for axes in figure.axes:
        if axes.axison and not np.isfinite(axes.dataLim.get_points()).all():
            # Hidden, not removed: a neighbour may share them.
            axes.tick_params(which="both", left=False, bottom=False, labelleft=False, labelbottom=False)
            axes.text(0.5, 0.5, "not run", ha="center", va="center", color="0.4", transform=axes.transAxes)
    if runs is not None:
        footer = " ".join([footnotes.budgets(runs), *footnotes.data_sets(runs), *footnotes.cautions(runs)])
        footer = textwrap.fill(footer, round(20 * figure.get_figwidth()))
        figure.supxlabel(plain(footer), x=0.01, ha="left", fontsize=6.5, color="0.3")


def _look_the_same(*pngs: bytes) -> bool:
    """Builds of Pillow compress one picture to different bytes, and CPUs round a resized photograph differently."""
    first, second = (np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), np.int16) for png in pngs)
    return first.shape == second.shape and bool(np.abs(first - second).max() <= ROUNDING)


def write(path: Path, item: Table | Figure, runs: pd.DataFrame | None = None) -> dict[str, bytes]:
    """A table as LaTeX and CSV, or a figure as PDF and PNG. A figure that looks the same keeps its files."""
    if isinstance(item, Table):
        files = {"tex": item.latex().encode(), "csv": item.csv().encode()}
    else:
        _finish(item, runs)
        files = {}
        for kind, metadata in METADATA.items():
            item.savefig(file := io.BytesIO(), format=kind, dpi=170, metadata=metadata)
            files[kind] = file.getvalue()
        with contextlib.suppress(OSError):  # absent or damaged
            there = {kind: path.with_name(f"{path.name}.{kind}").read_bytes() for kind in files}
            if _look_the_same(there["png"], files["png"]):
                return there
    for kind, content in files.items():
        write_atomically(path.with_name(f"{path.name}.{kind}"), content)
    return files
