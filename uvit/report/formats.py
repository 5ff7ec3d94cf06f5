"""A table of numbers, turned into text last: as HTML, booktabs LaTeX and CSV."""

import html
import re
import zlib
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
    "\n": " ",
}
PROSE_LENGTH = 40  # a column with a longer cell wraps in print


def latex_text(text: str) -> str:
    escaped = re.sub(r"(?<=\w)\{-\}(?=\w)", "-", text.translate(str.maketrans(LATEX)))
    return re.sub(r"\{-\}(?=\d)", "$-$", escaped)  # a line could break after a hyphen, and lose the sign


@dataclass(repr=False)
class Table:
    caption: str
    cells: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    formats: dict[str, str] = field(default_factory=dict)  # of the columns that hold numbers
    background: list[str] = field(default_factory=list)  # notes for the LaTeX file alone: a notebook says them once
    in_every_row: dict[str, str] = field(default_factory=dict)  # columns for the CSV file alone, which has no notes

    def text(self, separators: bool = True) -> pd.DataFrame:
        def cell(value: Any, style: str) -> str:
            return value if isinstance(value, str) else "" if pd.isna(value) else format(value, style)

        styles = {name: self.formats.get(name, "").lstrip("" if separators else ",") for name in self.cells}
        text = {name: [cell(value, style) for value in self.cells[name]] for name, style in styles.items()}
        return pd.DataFrame(text if len(self.cells) else {"Result": ["not run"]})

    def _for_reading(self) -> pd.DataFrame:
        """The first column names each block of rows once."""
        text = self.text()
        text.iloc[:, 0] = text.iloc[:, 0].where(text.iloc[:, 0] != text.iloc[:, 0].shift(), "")
        return text

    def latex(self) -> str:
        text = self._for_reading()
        wrapped = [name for name in text if text[name].str.len().max() > PROSE_LENGTH]
        paragraph = rf"p{{{0.7 / max(2, len(wrapped)):.2f}\linewidth}}"
        alignments = "".join(paragraph if name in wrapped else "r" if name in self.formats else "l" for name in text)
        styled = text.style.hide().format(latex_text)
        styled.format_index(lambda name: r"\shortstack{" + r"\\".join(map(latex_text, name.split())) + "}", axis=1)
        lines = [
            r"% Needs \usepackage{booktabs}",
            r"\begin{table}\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{latex_text(self.caption)}}}",
            r"\providecommand{\resizebox}[3]{#3}% With graphicx, a wide table shrinks to fit",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            styled.to_latex(hrules=True, column_format=alignments).strip() + "}",
            *(rf"\par\smallskip\raggedright {latex_text(note)}" for note in (*self.background, *self.notes)),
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
        text = self._for_reading()
        styled = text.style.hide().format(escape="html").format_index(escape="html", axis=1)
        number = "text-align: right; white-space: nowrap;"
        words = "text-align: left;"
        sides = [
            {"selector": f".col{index}", "props": number if name in self.formats else words}
            for index, name in enumerate(text)
        ]
        styled.set_table_styles([*sides, {"selector": "th.col_heading", "props": "white-space: normal;"}])
        styled.set_uuid(f"{zlib.crc32(repr(self).encode()):x}")  # the same in every run
        styled.cell_ids = False
        table = styled.to_html(table_attributes='style="margin-left: 0; table-layout: auto"')
        notes = "".join(f"<small>{html.escape(note)}</small><br>\n" for note in self.notes)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">'
            f"<p><b>{html.escape(self.caption)}</b></p>\n{table}<p>{notes}</p></div>"
        )

    def __repr__(self) -> str:
        return "\n".join([self.caption, self._for_reading().to_string(index=False), *self.notes])
