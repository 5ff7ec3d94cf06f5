"""Executed notebooks and the manual as linked HTML pages, which need no network."""

import copy
import html
import json
import re
from pathlib import Path
from typing import Any

import nbformat
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters import markdown2html_mistune

from uvit.experiments.presets import BUDGETS
from uvit.system import paths
from uvit.system.storage import write_atomically

SOURCE = paths.SOURCES / "notebooks"
NOTEBOOKS = (
    *("00_start", "claims", "compare"),
    *(f"{kind}{number}" for kind in ("table", "figure") for number in range(1, 7)),
    *("propositions", "protocol", "controls", "text", "layers"),
)
MATH = re.compile(r"\$\$(.+?)\$\$|\$([^$\n]+?)\$", re.DOTALL)
PAGE = """<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>{title}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>body {{font: 16px/1.6 sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em}} h1 {{line-height: 1.2}}
pre, table {{display: block; overflow-x: auto}} td, th {{padding: .2em .6em; text-align: left; vertical-align: top}}
.anchor-link {{display: none}}</style><body>{body}</body></html>"""
HOME = '<nav style="font: 16px sans-serif; padding: 1em"><a href="index.html">All pages</a></nav>'
INDEX = """<h1>On the Necessity of Attention-FFN Split in Vision Transformers</h1>
<p>An independent reproduction of <a href="https://arxiv.org/abs/2610.10303">the paper</a>.</p>{budgets}
<h2>Notebooks</h2><ul>{notebooks}</ul><h2>Manual</h2><ul>{manual}</ul>"""


def _linked(page: str) -> str:
    return re.sub(r'href="(?:\.\./)?(?:docs/|notebooks/)?(\w+)\.(?:ipynb|md)\b', r'href="\1.html', page)


def _heading(markdown: str) -> str:
    return html.escape(next(line[2:] for line in markdown.splitlines() if line.startswith("# ")))


def _notebook_page(notebook: Any, name: str, exporter: HTMLExporter) -> str:
    """Equations become MathML, which browsers typeset themselves."""
    notebook = copy.deepcopy(notebook)
    equations = []

    def set_aside(found: re.Match[str]) -> str:
        equations.append(convert(found[1] or found[2], display="block" if found[1] else "inline"))
        return f"EQUATION{len(equations) - 1}X"

    for cell in notebook.cells:
        cell.source = MATH.sub(set_aside, cell.source) if cell.cell_type == "markdown" else cell.source
    page = exporter.from_notebook_node(notebook, {"metadata": {"name": name}})[0]
    page = re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)
    # nbconvert does not pass on an image's alt text.
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    alts = (
        output.metadata.get("image/png", {}).get("alt", "")
        for output in outputs
        if "image/png" in output.get("data", ())
    )
    page = re.sub("No description has been provided for this image", lambda _: html.escape(next(alts, "")), page)
    page = re.sub(r"EQUATION(\d+)X", lambda found: equations[int(found[1])], page)
    return re.sub(r"<body[^>]*>", lambda body: body[0] + HOME, _linked(page), count=1)


def _manual_page(markdown: str) -> str:
    """Headings get the anchors that GitHub gives them."""
    body = markdown2html_mistune(markdown)
    body = re.sub(r'(?<=<h\d id=")[^"]*', lambda found: re.sub(r"%..|[^\w-]", "", found[0].lower()), body)
    return PAGE.format(title=_heading(markdown), body=HOME + _linked(body))


def write_report(outcomes: dict[str, tuple[Any, str]], budget: str, folder: Path) -> None:
    """Add executed notebooks, each with its error if it failed, to the pages that `folder` already has."""
    ledger = folder / "pages.json"
    exporter = HTMLExporter()
    pages = {}
    built = json.loads(ledger.read_bytes()) if ledger.is_file() else {}
    built = {name: state for name, state in built.items() if (folder / f"{name}.html").is_file()}
    notebooks = []
    manual = []
    for name in NOTEBOOKS:
        title = _heading(nbformat.read(SOURCE / f"{name}.ipynb", 4).cells[0].source)
        if name in outcomes:
            pages[name] = _notebook_page(outcomes[name][0], name, exporter)
            built[name] = [budget, outcomes[name][1]]
        elif name not in built:
            body = f"{HOME}<h1>{title}</h1><p>Not built yet. <code>uvit reproduce {name}</code> builds this page.</p>"
            pages[name] = PAGE.format(title=title, body=body)
        state, error = built.get(name, ["not built", ""])
        failure = f" <b>failed:</b> {html.escape(error)}" if error else ""
        notebooks.append(f'<li><a href="{name}.html">{title}</a> ({state}){failure}</li>')
    for path in [*sorted(paths.SOURCES.glob("docs/*.md")), paths.SOURCES / "CHANGELOG.md"]:
        pages[path.stem] = _manual_page(markdown := path.read_text("utf-8"))
        manual.append(f'<li><a href="{path.stem}.html">{_heading(markdown)}</a></li>')
    budgets = "".join(
        f"<p><b>{name}:</b> {BUDGETS[name].caveat}</p>" for name in sorted({each for each, _ in built.values()})
    )
    body = INDEX.format(budgets=budgets, notebooks="\n".join(notebooks), manual="\n".join(manual))
    for name, page in (pages | {"index": PAGE.format(title="uvit report", body=body)}).items():
        write_atomically(folder / f"{name}.html", page.encode())
    write_atomically(ledger, json.dumps(built).encode())
