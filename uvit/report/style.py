"""The look that all figures share, and their files."""

import io
import textwrap
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from uvit.experiments.presets import BUDGETS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"ViT": "#0072B2", "uViT": "#D55E00", "xViT": "#009E73"}
OTHERS = ("#000000", "#CC79A7", "#E69F00", "#56B4E9", "#999999")
MARKERS = {"ViT": "s", "uViT": "o", "xViT": "^"}
TEXT_WIDTH = 7.0  # inches


def use_style() -> None:
    mpl.rcParams.update(
        {
            "font.size": 8,
            "axes.titlesize": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.prop_cycle": cycler(color=OTHERS),
            "legend.frameon": False,
            "lines.linewidth": 1.3,
            "lines.markersize": 4,
            "pdf.fonttype": 42,
        }
    )


def look(model: str) -> dict[str, str]:
    """A model's colour and marker. Others than our three take the next colour."""
    return {"marker": MARKERS.get(model, "D")} | ({"color": COLOURS[model]} if model in COLOURS else {})


def plain(text: str) -> str:
    return text.replace("$", r"\$")


def _about(runs: pd.DataFrame) -> str:
    sets = dict(zip(runs.data, runs.about, strict=True))
    words = [BUDGETS[runs.attrs["budget"]].notice]
    words += [f"{label}: {about or 'not run'}." for label, about in sets.items()]
    if failed := dict.fromkeys(f"{run.model} {run.shape}" for run in runs[runs.failed].itertuples()):
        words.append(f"Failed to train: {', '.join(failed)}.")
    return " ".join(words)


def panels(
    rows: int, columns: int, height: float, footer: str | pd.DataFrame, alt: str, **options: Any
) -> tuple[Figure, Any]:
    """A figure and its 2-D array of axes. `alt` describes it in words; given runs, the footer names their data."""
    footer = footer if isinstance(footer, str) else _about(footer)
    figure = Figure((TEXT_WIDTH, height), layout="constrained")
    figure.set_label(alt)
    figure.supxlabel(plain(textwrap.fill(footer, 140)), x=0.01, ha="left", fontsize=6.5, color="0.3")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def finish(axes: Any, legend: bool = True, **labels: Any) -> None:
    """Label a panel, and say "not run" in one that has nothing to show."""
    axes.set(**labels)
    if not axes.has_data():
        # Hidden, not removed: a neighbour may share them.
        axes.tick_params(which="both", left=False, bottom=False, labelleft=False, labelbottom=False)
        axes.text(0.5, 0.5, "not run", ha="center", va="center", color="0.4", transform=axes.transAxes)
    elif legend and axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=7)


def render(figure: Figure, kind: str) -> bytes:
    """Without a date, so that the same records give the same bytes."""
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=170, metadata={"CreationDate": None} if kind == "pdf" else {})
    return file.getvalue()
