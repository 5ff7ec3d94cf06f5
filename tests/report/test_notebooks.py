import ast
import csv
import json
import re
import shutil

import nbformat
import pytest
from harness import ROOT, finish, invent, pair_of, start

from uvit.report import Study, Table, parameters, reproduce
from uvit.report.pages import NOTEBOOKS, write_report
from uvit.system import paths
from uvit.system.errors import UvitError


def code_of(name):
    return [
        cell.source for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells if cell.cell_type == "code"
    ]


def test_parameters_arrive_as_text():
    given = {"budget": "laptop", "seeds": "0, 2", "scale": "small,large", "datasets": ["svhn"], "train": "false"}
    chosen = parameters.selection(given)
    assert (chosen.seeds, chosen.scales, chosen.datasets) == ((0, 2), ("small", "large"), ("svhn",))
    assert not parameters.trains(given)


@pytest.mark.parametrize(
    ("given", "valid"),
    [
        ({"budget": "laptp"}, "demo, laptop, paper"),
        ({"scale": "huge"}, "small, base, large"),
        ({"datasets": "cifar11"}, "cifar10, cifar100"),
        ({"seeds": "one"}, "whole numbers"),
        ({"train": "maybe"}, "true, yes"),
    ],
)
def test_a_bad_value_names_the_valid_ones(given, valid):
    with pytest.raises(UvitError, match=valid):
        Study(given, " ".join(given))


def test_only_the_defaults_reach_the_committed_figures(monkeypatch):
    monkeypatch.delenv("UVIT_RESULTS_DIR")
    assert parameters.are_defaults({"budget": "laptop", "scale": None, "train": False})
    assert not any(map(parameters.are_defaults, ({"budget": "demo"}, {"scale": "base"}, {"seeds": 0}, {"train": True})))


def test_a_cell_run_after_a_change_of_parameters_follows_them(tmp_path, monkeypatch):
    """As in JupyterLab: run all, change the parameters, and run only a table's cell."""
    monkeypatch.delenv("UVIT_FIGURES_DIR")
    monkeypatch.delenv("UVIT_RESULTS_DIR")
    monkeypatch.setattr(paths, "home", lambda: tmp_path)
    shutil.copytree(ROOT / "results/records", tmp_path / "results/records")
    defaults, setup, *cells = code_of("table5")
    (table,), namespace = [cell for cell in cells if "table5_{budget}" in cell], {}
    for cell in (defaults, setup, table, 'budget, scale = "paper", "small"', table):
        exec(cell, namespace)
    assert [path.name for path in tmp_path.glob("paper_figures/*.csv")] == ["table5_laptop.csv"]
    rows = csv.DictReader((tmp_path / "paper_figures/local/table5_paper.csv").open())
    assert {row["Shape"] for row in rows} == {"12x6x384", "12x8x640"}
    namespace["scale"] = "base"
    with pytest.raises(UvitError, match="parameters have changed"):
        namespace["study"].show("stale", Table("", namespace["runs"]))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_committed_notebook(name):
    notebook, (_, *cells) = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4), code_of(name)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code"), "it is executed"
    assert not any(path in json.dumps(notebook) for path in (f"{ROOT}/", "site-packages", "/tmp/"))
    assert not re.search(r"(from|import) uvit\.(?!report\b)", "\n".join(cells))
    assert not reproduce._overrides(name, {}), "it is saved with its defaults"
    for cell in cells:
        names = [node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name | ast.arg)]
        bound = {
            getattr(node, "arg", None) or node.id
            for node in names
            if not isinstance(getattr(node, "ctx", None), ast.Load)
        }
        used = {getattr(node, "id", None) for node in names}
        assert not (used - bound) & {"runs", "paper", "pair", "sweeps"}, "no cell relies on runs that another read"


def test_papermill_as_typed_trains_nothing_and_prints_the_commands(tmp_path):
    finish(start("-m", "papermill", "notebooks/table5.ipynb", tmp_path / "out.ipynb", "-p", "scale", "base", cwd=ROOT))
    assert {row["Shape"] for row in csv.DictReader((tmp_path / "figures/table5.csv").open())} == {
        "12x12x768",
        "12x16x1280",
    }
    assert "uvit/pretrain.py --budget paper --arch uvit --scale base" in (tmp_path / "out.ipynb").read_text()
    assert not (tmp_path / "results").exists()


def test_the_report_ignores_saved_parameters_and_is_written_though_notebooks_fail(tmp_path, monkeypatch):
    source = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    for name, cell in (("table1", 'budget = "paper"\nscale = None'), ("table2", "# Parameters\nscael = 1")):
        notebook = nbformat.read(source / f"{name}.ipynb", 4)
        if name == "table1":
            notebook.cells[1].source = cell
        else:  # what papermill injects for a misspelt name
            notebook.cells.insert(2, nbformat.v4.new_code_cell(cell))
        nbformat.write(notebook, source / f"{name}.ipynb")
    monkeypatch.setattr(reproduce, "SOURCE", source)
    monkeypatch.setattr(reproduce, "MOST_AT_ONCE", 1)
    invent(pair_of([1.0], []))
    next((tmp_path / "results/local").iterdir()).write_text("{")
    with pytest.raises(UvitError, match="saved with its own budget"):
        reproduce.build_report(("table1",), {}, tmp_path, defaults=True, in_place=True)
    with pytest.raises(UvitError, match=r"table2 failed.* no parameter 'scael'.*\ntable5 failed.* not a whole record"):
        reproduce.build_report(("table1", "table2", "table5"), {"budget": "laptop"}, tmp_path, False, False)
    assert (tmp_path / "figures/table1_laptop.csv").exists() and "not a whole" in (tmp_path / "index.html").read_text()


def test_pages_add_up_link_to_what_they_name_and_need_no_network(tmp_path):
    assert {path.stem for path in ROOT.glob("notebooks/*.ipynb")} == set(NOTEBOOKS)
    for name, budget in (("table5", "laptop"), ("00_start", "demo")):
        write_report({name: (nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4), "")}, budget, tmp_path)
    pages = {path.name: path.read_text() for path in tmp_path.glob("*.html")}
    assert re.search(r'table5.html">[^<]*</a> \(laptop\)', pages["index.html"]) and "Not built" in pages["table2.html"]
    for page in pages.values():
        for target, anchor in re.findall(r'href="(?!https?:)([^"#]+)#?([^"]*)"', page):
            assert target in pages and (not anchor or f'id="{anchor}"' in pages[target]), (target, anchor)
        assert not re.search(r'<script|(src|<link[^>]*href)="http|No description has been provided', page)
    assert "<math" in pages["table5.html"] and r"\leftarrow" not in pages["table5.html"]
