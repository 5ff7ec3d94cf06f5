"""A table as a paper prints it: in sections, with the best of each in bold, and a label."""

import html
from dataclasses import dataclass, field

import pandas as pd

from uvit.report.formats import Table, latex_text

SYMBOLS = {"±": r"$\pm$", "×": r"$\times$"}
TEXT_COLUMNS = 2  # the model and its shape; the rest are numbers


def _latex(text: str) -> str:
    return latex_text(text).translate(str.maketrans(SYMBOLS))


@dataclass(repr=False, kw_only=True)
class PaperTable(Table):
    """`cells` holds the numbers, a column for each, and goes to the CSV file. `shown` is what a reader sees."""

    shown: pd.DataFrame  # text, indexed by the title of each row's section
    bold: set[tuple[int, str]] = field(default_factory=set)  # cells of `shown`, by row number and column
    label: str
    comments: list[str] = field(default_factory=list)  # in the LaTeX source

    def _rows(self) -> list[tuple[str, list[tuple[str, bool]]]]:
        """The title of the section that a row begins, if it does; and its cells, each with whether it is bold."""
        titles = self.shown.index
        return [
            (
                titles[number] if number == 0 or titles[number] != titles[number - 1] else "",
                [(text, (number, name) in self.bold) for name, text in row.items()],
            )
            for number, (_, row) in enumerate(self.shown.iterrows())
        ]

    def latex(self) -> str:
        width = len(self.shown.columns)
        body = []
        for number, (title, cells) in enumerate(self._rows()):
            if title or number == 0:
                body.append(r"\midrule")
            if title:
                body.append(rf"\multicolumn{{{width}}}{{l}}{{\textit{{{_latex(title)}}}}} \\")
            texts = (rf"\textbf{{{_latex(text)}}}" if is_bold else _latex(text) for text, is_bold in cells)
            body.append(" & ".join(texts) + r" \\")
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}",
            *(f"% {line}" for comment in self.comments for line in comment.splitlines()),
            r"\begin{table}\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_latex(self.caption)}}}",
            rf"\label{{{self.label}}}",
            r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * TEXT_COLUMNS}{'r' * (width - TEXT_COLUMNS)}}}",
            r"\toprule",
            " & ".join(map(_latex, self.shown.columns)) + r" \\",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\par\smallskip\raggedright\scriptsize {_latex(' '.join([*self.notes, *self.background]))}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[tuple[str, bool]]) -> str:
            markup = ""
            for index, (text, is_bold) in enumerate(cells):
                style = "text-align: left" if index < TEXT_COLUMNS else "text-align: right; white-space: nowrap"
                markup += f'<{tag} style="{style}{"; font-weight: bold" * is_bold}">{html.escape(text)}</{tag}>'
            return f"<tr>{markup}</tr>\n"

        heading = f'<tr><td colspan="{len(self.shown.columns)}" style="text-align: left"><i>{{}}</i></td></tr>\n'
        body = "".join(
            (heading.format(html.escape(title)) if title else "") + row("td", cells) for title, cells in self._rows()
        )
        notes = "".join(f"<small>{html.escape(note)}</small><br>\n" for note in self.notes)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto"><p>{html.escape(self.caption)}</p>\n'
            f'<table style="margin-left: 0; table-layout: auto">\n'
            f"<thead>{row('th', [(name, True) for name in self.shown])}</thead>\n"
            f"<tbody>{body}</tbody></table><p>{notes}</p></div>"
        )

    def __repr__(self) -> str:
        if self.shown.empty:
            return f"{self.caption}\n\nnot run"
        header, *lines = self.shown.to_string(index=False).splitlines()
        body = [f"{title}\n{line}" if title else line for (title, _), line in zip(self._rows(), lines, strict=False)]
        return "\n".join([self.caption, "", header, *body, "", *self.notes])
