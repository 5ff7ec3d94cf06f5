"""Executed notebooks and the manual as linked HTML pages, which need no network."""

import base64
import copy
import html
import json
import re
from pathlib import Path
from string import Template
from typing import Any

import nbformat
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters import markdown2html_mistune
from pygments.formatters import HtmlFormatter

from uvit.experiments.presets import BUDGETS
from uvit.system import paths
from uvit.system.storage import write_atomically

SOURCE = paths.SOURCES / "notebooks"
NOTEBOOKS = (
    *("00_start", "claims", "headline", "leaderboard", "compare"),
    *(f"{kind}{number}" for kind in ("table", "figure") for number in range(1, 7)),
    *("propositions", "protocol", "controls", "text", "layers"),
)
MATH = re.compile(r"\$\$(.+?)\$\$|\$([^$\n]+?)\$", re.DOTALL)
HOME = '<nav><a href="index.html">← All pages</a></nav>'
INDEX = """<h1>On the Necessity of Attention-FFN Split in Vision Transformers</h1>
<p>An independent reproduction of <a href="https://arxiv.org/abs/2610.10303">the paper</a>.</p>
{findings}<h2>Notebooks</h2>{caveat}<ul>{notebooks}</ul><h2>Manual</h2><ul>{manual}</ul>"""


def _manual() -> list[Path]:
    return [*sorted(paths.SOURCES.glob("docs/*.md")), paths.SOURCES / "CHANGELOG.md"]


def _relinked(body: str, folder: Path) -> str:
    """Links from a file in `folder` lead to pages. One to a file without a page, such as code, becomes text."""
    pages = {path.resolve(): path.stem for path in (*_manual(), *(SOURCE / f"{name}.ipynb" for name in NOTEBOOKS))}
    pages[(paths.SOURCES / "README.md").resolve()] = "index"

    def relinked(link: re.Match[str]) -> str:
        page = pages.get((folder / link["file"]).resolve())
        return f'<a href="{page}.html{link["anchor"]}">{link["text"]}</a>' if page else link["text"]

    pattern = r'<a href="(?!\w+:)(?P<file>[^"#]+)(?P<anchor>[^"]*)"[^>]*>(?P<text>.*?)</a>'
    return re.sub(pattern, relinked, body, flags=re.DOTALL)


def _page(title: str, body: str) -> str:
    template = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    colours = "\n".join(HtmlFormatter().get_token_style_defs(".highlight"))
    return template.substitute(title=title, body=body, highlighting=colours)


def _heading(markdown: str) -> str:
    return html.escape(next(line[2:] for line in markdown.splitlines() if line.startswith("# ")))


def _from_notebook(notebook: Any, exporter: HTMLExporter) -> str:
    """Equations become MathML, which browsers typeset themselves."""
    notebook = copy.deepcopy(notebook)
    equations = []

    def placeholder(found: re.Match[str]) -> str:
        mathml = convert(found[1] or found[2], display="block" if found[1] else "inline")
        equations.append(f'<span class="equation">{mathml}</span>' if found[1] else mathml)
        return f"EQUATION{len(equations) - 1}X"

    for cell in notebook.cells:
        cell.source = MATH.sub(placeholder, cell.source) if cell.cell_type == "markdown" else cell.source
    page = re.sub(r"<script.*?</script>", "", exporter.from_notebook_node(notebook)[0], flags=re.DOTALL)
    # nbconvert does not pass on an image's alt text.
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    alts = (
        output.metadata.get("image/png", {}).get("alt", "")
        for output in outputs
        if "image/png" in output.get("data", ())
    )
    page = re.sub("No description has been provided for this image", lambda _: html.escape(next(alts, "")), page)
    # A heading's placeholder is also in its id, inside a tag, where it must stay.
    return _relinked(re.sub(r"EQUATION(\d+)X(?![^<]*>)", lambda found: equations[int(found[1])], page), SOURCE)


def _from_markdown(markdown: str, folder: Path) -> str:
    """Headings get the anchors that GitHub gives them, and pictures are embedded."""

    def embedded(found: re.Match[str]) -> str:
        if not (path := folder / found[2]).is_file():  # a wheel carries no figures
            return ""
        return f'<img{found[1]}src="data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"{found[3]}>'

    body = re.sub(r'<a class="anchor-link".*?</a>', "", markdown2html_mistune(markdown))
    body = re.sub(r'(?<=<h\d id=")[^"]*', lambda found: re.sub(r"%..|[^\w-]", "", found[0].lower()), body)
    return re.sub(r'<img([^>]*)src="([^"]+\.png)"([^>]*)>', embedded, _relinked(body, folder))


def write_report(outcomes: dict[str, tuple[Any, str]], budget: str, folder: Path) -> None:
    """Add executed notebooks, each with its error if it failed, to the pages that `folder` already has."""
    ledger = folder / "pages.json"
    exporter = HTMLExporter(template_name="basic")
    pages = {}
    built = json.loads(ledger.read_bytes()) if ledger.is_file() else {}
    built = {name: state for name, state in built.items() if (folder / f"{name}.html").is_file()}
    notebooks = []
    manual = []
    for name in NOTEBOOKS:
        title = _heading(nbformat.read(SOURCE / f"{name}.ipynb", 4).cells[0].source)
        if name in outcomes:
            pages[name] = _page(title, HOME + _from_notebook(outcomes[name][0], exporter))
            built[name] = [budget, outcomes[name][1]]
        elif name not in built:
            body = f"{HOME}<h1>{title}</h1><p>Not built yet. <code>uvit reproduce {name}</code> builds this page.</p>"
            pages[name] = _page(title, body)
        state, error = built.get(name, ["not built", ""])
        # A page may hold tables of two budgets, and each names its own.
        mark = f" ({state})" if state in ("demo", "not built") else ""
        failure = f" <b>failed:</b> {html.escape(error)}" if error else ""
        notebooks.append(f'<li><a href="{name}.html">{title}</a>{mark}{failure}</li>')
    for path in _manual():
        title = _heading(markdown := path.read_text("utf-8"))
        pages[path.stem] = _page(title, HOME + _from_markdown(markdown, path.parent))
        manual.append(f'<li><a href="{path.stem}.html">{title}</a></li>')

    sections = re.split(r"^(?=## )", (paths.SOURCES / "README.md").read_text("utf-8"), flags=re.MULTILINE)
    findings = "".join(section for section in sections if section.startswith("## Findings"))
    is_demo = any(state == "demo" for state, _ in built.values())
    caveat = (
        f"<p><b>demo:</b> {BUDGETS['demo'].caveat} <code>make paper</code> builds these pages from our records.</p>"
    )
    body = INDEX.format(
        findings=_from_markdown(findings, paths.SOURCES),
        caveat=caveat if is_demo else "",
        notebooks="\n".join(notebooks),
        manual="\n".join(manual),
    )
    for name, page in (pages | {"index": _page("uvit: what we found", body)}).items():
        write_atomically(folder / f"{name}.html", page.encode())
    write_atomically(ledger, json.dumps(built).encode())
