"""A table of numbers, turned into text last: as HTML, booktabs LaTeX and CSV."""

import html
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

# The Styler's own escaping leaves several of these as syntax.
LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*-"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "\n": " ",
}
NAMING_COLUMNS = 2  # of a table's `shown`, such as the model and its shape; the rest are numbers
PROSE_LENGTH = 40  # a column with a longer cell wraps in print


def latex_text(text: str) -> str:
    escaped = re.sub(r"(?<=\w)\{-\}(?=\w)", "-", text.translate(str.maketrans(LATEX)))
    return re.sub(r"\{-\}(?=\d)", "$-$", escaped)  # a line could break after a hyphen, and lose the sign


def _word_above_word(heading: str) -> str:
    return r"\shortstack{" + r"\\".join(map(latex_text, heading.split())) + "}"


@dataclass(repr=False)
class Table:
    """The CSV file holds `cells`. So do the other forms, unless `shown` lays them out as a paper would."""

    caption: str
    cells: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    formats: dict[str, str] = field(default_factory=dict)  # of the columns that hold numbers
    background: list[str] = field(default_factory=list)  # notes for the LaTeX file alone: a notebook says them once
    in_every_row: dict[str, str] = field(default_factory=dict)  # columns of the CSV file, and comments in LaTeX
    shown: pd.DataFrame | None = None  # text, indexed by the title of each row's section
    bold: set[tuple[int, str]] = field(default_factory=set)  # cells of `shown`, by row number and column
    label: str = ""

    def text(self, separators: bool = True) -> pd.DataFrame:
        def cell(value: Any, style: str) -> str:
            return value if isinstance(value, str) else "" if pd.isna(value) else format(value, style)

        styles = {name: self.formats.get(name, "").lstrip("" if separators else ",") for name in self.cells}
        text = {name: [cell(value, style) for value in self.cells[name]] for name, style in styles.items()}
        return pd.DataFrame(text if len(self.cells) else {"Result": ["not run"]})

    def _for_reading(self, escape: Callable[[str], str] = str, bold: str = "%s", italic: str = "%s") -> pd.DataFrame:
        """A block of rows is named once: in the first column, or by a row that holds its section's title."""
        if self.shown is None or self.shown.empty:
            text = self.text()
            text.iloc[:, 0] = text.iloc[:, 0].where(text.iloc[:, 0] != text.iloc[:, 0].shift(), "")
            return text.map(escape)
        rows = []
        for number, (title, row) in enumerate(self.shown.map(escape).iterrows()):
            if title and (number == 0 or title != self.shown.index[number - 1]):
                rows.append([italic % escape(title)] + [""] * (len(row) - 1))
            rows.append([bold % cell if (number, name) in self.bold else cell for name, cell in row.items()])
        return pd.DataFrame(rows, columns=self.shown.columns)

    def _holds_numbers(self, name: str) -> bool:
        return name in (self.formats if self.shown is None else self.shown.columns[NAMING_COLUMNS:])

    def latex(self) -> str:
        text = self._for_reading()
        wrapped = [name for name in text if text[name].str.len().max() > PROSE_LENGTH]
        paragraph = rf"p{{{0.7 / max(2, len(wrapped)):.2f}\linewidth}}"
        sides = "".join(paragraph if name in wrapped else "r" if self._holds_numbers(name) else "l" for name in text)
        styled = self._for_reading(latex_text, r"\textbf{%s}", r"\textit{%s}").style.hide()
        is_narrow = self.shown is not None
        styled.format_index(latex_text if is_narrow else _word_above_word, axis=1)
        tabular = styled.to_latex(hrules=True, column_format=sides).strip()
        tabular = tabular.replace("\\\\\n\\textit", "\\\\\n\\midrule\n\\textit")  # a rule between sections
        notes = latex_text(" ".join([*self.notes, *self.background]))
        lines = [
            r"% Needs \usepackage{booktabs}",
            *(f"% {line}" for note in self.in_every_row.values() for line in note.splitlines()),
            r"\begin{table}\centering\setlength{\tabcolsep}{3pt}" + (r"\small" if is_narrow else r"\scriptsize"),
            rf"\caption{{{latex_text(self.caption)}}}",
            *[rf"\label{{{self.label}}}"] * bool(self.label),
            r"\providecommand{\resizebox}[3]{#3}% With graphicx, a wide table shrinks to fit",
            r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            tabular + "}",
            rf"\par\smallskip\raggedright\scriptsize {notes}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def csv(self) -> str:
        """Text that a spreadsheet would run as a formula gains an apostrophe."""
        text = self.text(separators=False).assign(**self.in_every_row)
        for name in text.columns.difference(list(self.formats)):
            text[name] = text[name].str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
        return text.to_csv(index=False, lineterminator="\n")

    def _repr_html_(self) -> str:
        text = self._for_reading(html.escape, "<b>%s</b>", "<i>%s</i>")
        styled = text.style.hide().format_index(escape="html", axis=1)
        number = "text-align: right; white-space: nowrap;"
        words = "text-align: left;"
        sides = [
            {"selector": f".col{index}", "props": number if self._holds_numbers(name) else words}
            for index, name in enumerate(text)
        ]
        styled.set_table_styles([*sides, {"selector": "th.col_heading", "props": "white-space: normal;"}])
        styled.set_uuid(f"{zlib.crc32(repr(self).encode()):x}")  # the same in every run
        styled.cell_ids = False
        table = styled.to_html(table_attributes='style="margin-left: 0; table-layout: auto"')
        notes = "".join(f"<small>{html.escape(note)}</small><br>\n" for note in self.notes)
        caption = html.escape(self.caption) if self.label else f"<b>{html.escape(self.caption)}</b>"
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">'
            f"<p>{caption}</p>\n{table}<p>{notes}</p></div>"
        )

    def __repr__(self) -> str:
        return "\n".join([self.caption, self._for_reading().to_string(index=False), *self.notes])
