import matplotlib as mpl
import pytest
from matplotlib.figure import Figure

mpl.use("Agg")


@pytest.fixture
def drawn(monkeypatch):
    """The figures that are saved, in order. They are not rendered, which is most of a notebook's time."""
    figures = {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.update({figure: None}))
    return figures
