"""One table of text, as booktabs LaTeX, CSV and HTML."""

import html
import re
from dataclasses import dataclass, field

import pandas as pd

LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*-"},  # after a row's end, or doubled, these would be syntax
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
NUMBER = re.compile(r"[+-]?[\d,.]+")
PROSE_LENGTH, LINE_LENGTH = 32, 125  # in characters


def latex_text(text: str) -> str:
    escaped = re.sub(r"(?<=\w)\{-\}(?=\w)", "-", text.translate(str.maketrans(LATEX)))
    return re.sub(r"\{-\}(?=\d)", "$-$", escaped)  # a line could break after a hyphen, and lose the sign


def csv_text(text: str) -> str:
    """Numbers lose their thousands separators; what a spreadsheet would run as a formula gains an apostrophe."""
    if NUMBER.fullmatch(text):
        return text.replace(",", "")
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text


@dataclass(repr=False)
class Table:
    caption: str
    cells: pd.DataFrame  # of text; a line break in a heading is kept in print
    notes: list[str] = field(default_factory=list)

    def _for_reading(self) -> pd.DataFrame:
        """The first column names each block of rows once."""
        cells, first = self.cells.copy(), self.cells.iloc[:, 0]
        cells.iloc[:, 0] = first.where(first != first.shift(), "")
        return cells

    def _alignments(self) -> list[str]:
        numeric = [any(map(NUMBER.fullmatch, column)) for _, column in self.cells.items()]
        lengths = [max(map(len, [*column, *str(name).split("\n")])) + 2 for name, column in self.cells.items()]
        # In a table too wide for the page, the long columns wrap and share what the others leave.
        wrapped = [sum(lengths) > LINE_LENGTH and length > PROSE_LENGTH for length in lengths]
        long = sum(length for length, wraps in zip(lengths, wrapped, strict=True) if wraps)
        room = max(0.3, 0.95 - (sum(lengths) - long) / LINE_LENGTH)
        return [
            rf"p{{{room * length / long:.2f}\linewidth}}" if wraps else "r" if right else "l"
            for right, wraps, length in zip(numeric, wrapped, lengths, strict=True)
        ]

    def latex(self) -> str:
        cells = self._for_reading()
        cells.columns = [r"\shortstack{" + r"\\".join(map(latex_text, name.split("\n"))) + "}" for name in cells]
        styled = cells.style.hide().format(latex_text)
        lines = [
            r"% Needs \usepackage{booktabs}",
            r"\begin{table}\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{latex_text(self.caption)}}}",
            styled.to_latex(hrules=True, column_format="".join(self._alignments())).strip(),
            *(rf"\par\smallskip\raggedright {latex_text(note)}" for note in self.notes),
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def csv(self) -> str:
        cells = self.cells.map(csv_text).rename(columns=lambda name: name.replace("\n", " "))
        return cells.to_csv(index=False, lineterminator="\n")

    def _repr_html_(self) -> str:
        sides = ["right" if each == "r" else "left" for each in self._alignments()]

        def row(tag: str, texts: list[str]) -> str:
            escaped = (html.escape(text).replace("\n", "<br>") for text in texts)
            cells = (f'<{tag} style="text-align: {s}">{text}</{tag}>' for s, text in zip(sides, escaped, strict=True))
            return f"<tr>{''.join(cells)}</tr>\n"

        body = "".join(row("td", texts) for texts in self._for_reading().to_numpy().tolist())
        notes = "".join(f"<small>{html.escape(note)}</small><br>\n" for note in self.notes)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self.caption)}</b></p>\n'
            f'<table style="margin-left: 0; table-layout: auto"><thead>{row("th", list(self.cells))}</thead>\n'
            f"<tbody>{body}</tbody></table>\n<p>{notes}</p></div>"
        )

    def __repr__(self) -> str:
        cells = self._for_reading().rename(columns=lambda name: name.replace("\n", " "))
        return "\n".join([self.caption, cells.to_string(index=False), *self.notes])
