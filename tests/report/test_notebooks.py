import json
import re
import shutil
import sys
from symtable import symtable
from urllib.parse import unquote

import nbformat
import pytest
from harness import ROOT, code_of, examples, finish, run_notebook, saved_rows, start
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from uvit import report
from uvit.report import parameters, reproduce
from uvit.report.pages import NOTEBOOKS, write_report
from uvit.system.errors import UvitError


@pytest.fixture
def jupyter(monkeypatch):
    """Runs cells in a real IPython, in this process. Gives the first error."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def run(*cells):
        errors = (shell.run_cell(cell, store_history=True).error_in_exec for cell in cells)
        return next((str(error) for error in errors if error), None)

    yield run
    InteractiveShell.clear_instance()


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
        report.use_parameters(**given)


def test_only_the_defaults_reach_the_committed_figures(monkeypatch):
    monkeypatch.delenv("UVIT_RESULTS_DIR")
    assert parameters.are_defaults({"budget": "laptop", "scale": None, "train": False})
    assert not any(map(parameters.are_defaults, ({"budget": "demo"}, {"scale": "base"}, {"seeds": 0}, {"train": True})))


def test_a_misspelt_parameter_is_refused_though_the_kernel_remembers_the_right_one(jupyter, capsys):
    defaults, setup, read, *_ = code_of("table5")
    misspelt = defaults.replace("scale = None", 'scael = "large"')
    assert "no parameter 'scael'. Did you mean 'scale'?" in jupyter(misspelt, setup)
    assert capsys.readouterr().out.strip().count("\n") == 0, "the error is one line"
    assert jupyter(defaults.replace("scale = None", 'scale = "base"'), setup, read) is None
    assert "'scael'" in jupyter(misspelt, setup) and "'scael'" in jupyter(misspelt, read)
    assert "'seed'" in jupyter(defaults + '\nseed = "0"', setup)
    assert "'dataset'" in jupyter(defaults + '\ndataset = "cifar10"', setup)
    assert "no longer sets 'scale'" in jupyter(defaults.replace("scale = None", "#"), setup)


def test_nothing_is_saved_under_other_parameters_than_it_was_read_with(jupyter, tmp_path):
    defaults, setup, read, *cells = code_of("table5")
    changed = defaults.replace('budget = "laptop"', 'budget = "paper"')
    (table,) = (cell for cell in cells if 'f"table5_{budget}"' in cell)
    assert "parameters have changed" in jupyter(defaults, setup, read, changed, table)
    assert "parameters have changed" in jupyter(setup, table) and not (tmp_path / "figures").exists()
    assert jupyter(read, table) is None and saved_rows("table5_paper")[0]["Shape"] == "12x6x384"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_committed_notebook(name):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code"), "it is executed"
    assert not any(path in json.dumps(notebook) for path in (f"{ROOT}/", "site-packages", "/tmp/", '"stderr"'))
    assert code_of(name)[0].startswith("# Parameters:") and not reproduce._overrides(name, {}), "it has its defaults"
    own, *later = (
        {each.get_name() for each in symtable(cell, name, "exec").get_symbols() if each.is_assigned()}
        for cell in code_of(name)
    )
    assert not own & set().union(*later), "no later cell takes a parameter's name"


@pytest.mark.parametrize("budget", ["laptop", "paper"])
@pytest.mark.parametrize("name", sorted({*NOTEBOOKS} - {"00_start", "figure1", "propositions", "table1"}))
def test_with_no_records_a_notebook_says_so(name, budget, drawn):
    run_notebook(name, budget=budget)
    assert any(text.get_text() == "not run" for axes in next(iter(drawn)).axes for text in axes.texts)


def test_papermill_as_typed_trains_nothing_and_prints_the_command(tmp_path):
    finish(start("-m", "papermill", "notebooks/table5.ipynb", tmp_path / "out.ipynb", "-p", "scale", "base", cwd=ROOT))
    assert {row["Shape"] for row in saved_rows("table5")} == {"12x12x768", "12x16x1280"}
    assert "uvit run table5 --budget paper --scale base" in (tmp_path / "out.ipynb").read_text()
    assert not (tmp_path / "results").exists()


def test_the_report_ignores_saved_parameters_and_is_written_though_notebooks_fail(tmp_path, monkeypatch):
    source = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    for name, cell in (
        ("table1", '# Parameters:\nbudget = "paper"\nscale = None'),
        ("table2", "# Parameters\nscael = 1"),
    ):
        notebook = nbformat.read(source / f"{name}.ipynb", 4)
        if name == "table1":
            notebook.cells[1].source = cell
            # As a notebook that trains does.
            spawn = "import multiprocessing; multiprocessing.get_context('spawn').Process(target=int).start()"
            notebook.cells.append(nbformat.v4.new_code_cell(spawn))
        else:  # what papermill injects for a misspelt name
            notebook.cells.insert(2, nbformat.v4.new_code_cell(cell))
        nbformat.write(notebook, source / f"{name}.ipynb")
    monkeypatch.setattr(reproduce, "SOURCE", source)
    monkeypatch.setattr(reproduce, "MOST_AT_ONCE", 1)
    with pytest.raises(UvitError, match="saved with its own budget"):
        reproduce.build_report(("table1",), {}, tmp_path, defaults=True, in_place=True)
    with pytest.raises(UvitError, match=r"^table2 failed.* no parameter 'scael'"):
        reproduce.build_report(("table1", "table2"), {"budget": "laptop"}, tmp_path, False, False)
    assert (tmp_path / "figures/table1_laptop.csv").exists() and "scael" in (tmp_path / "index.html").read_text()


def test_the_report_opens_with_the_findings_and_every_link_resolves_without_a_network(tmp_path):
    assert {path.stem for path in ROOT.glob("notebooks/*.ipynb")} == set(NOTEBOOKS)
    first, *rest = ((name, (nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4), "")) for name in NOTEBOOKS)
    write_report(dict([first]), "demo", tmp_path)
    assert "Not built" in (tmp_path / "table2.html").read_text()
    write_report(dict(rest), "laptop", tmp_path)
    pages = {path.name: path.read_text() for path in tmp_path.glob("*.html")}
    assert re.search("<h2[^>]*>([^<]*)", pages["index.html"])[1] == "Findings"
    assert "</a> (demo)" in pages["index.html"] and "(laptop)" not in pages["index.html"]
    for name, page in pages.items():
        for target, anchor in re.findall(r'href="(?!https?:)([^"#]*)#?([^"]*)"', page):
            assert not anchor or f'id="{anchor}"' in pages[target or name], (name, target, anchor)
            assert (target or name) in pages, (name, target)
        assert not re.search(r'<script|<link|src="(?!data:)|No description has been provided|alt=""', page), name
        assert not re.search(r'id="[^"]*<', page), name
    assert 'href="records.html"' in pages["table5.html"] and 'href="claims.html"' in pages["index.html"]
    assert "<math" in pages["table5.html"] and r"\leftarrow" not in pages["table5.html"]
    assert "<title>Table 5: uViT against" in pages["table5.html"]


def test_every_link_resolves_on_github_and_a_notebooks_in_jupyterlab():
    """`jupyter lab notebooks/` resolves ../ to its own root, so notebooks/docs is a link to docs/."""
    texts = {path: path.read_text("utf-8") for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
    for path in ROOT.glob("notebooks/*.ipynb"):
        texts[path] = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    for path, text in texts.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for link in map(unquote, re.findall(r"\]\((?!https?:)([^)#]+)", prose)):
            assert (path.parent / link).exists(), (path.name, link)
            assert path.suffix == ".md" or (path.parent / link.removeprefix("../")).exists(), (path.name, link)


def test_the_manuals_notebook(drawn, monkeypatch):
    monkeypatch.setenv("UVIT_RESULTS_DIR", str(ROOT / "results"))
    exec(*examples("docs/notebooks.md", "python"), {})
    (figure,) = drawn
    leads = [row["Lead over ViT"] for row in saved_rows("table5_laptop", ROOT / "paper_figures")]
    assert {f"{lead:+.2f}" for lead in figure.axes[0].lines[0].get_xdata()} == set(filter(None, leads))
