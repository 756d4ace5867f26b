"""Tables as Markdown and as LaTeX. Whatever is in a cell stays text."""

import re
from collections.abc import Collection, Mapping, Sequence

from calibrant.core.text import cell

TABLE_DIGITS = 4
_IN_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these two would be read as part of the line break before it.
    "[": "{[}",
    "*": "{*}",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
}
_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&~$]")
_MINUS = re.compile(r"(?<![^\s(])-(?=\d)")

Rows = Sequence[Mapping[str, object]]
# Each as its row's number and its column.
Cells = Collection[tuple[int, str]]


def markdown_table(rows: Rows, digits: int = TABLE_DIGITS, bold: Cells = ()) -> str:
    def text(value: object) -> str:
        return _MARKDOWN_SIGNS.sub(r"\\\g<0>", cell(value, digits))

    lines = [list(map(text, rows[0])), [":--", *["--:"] * (len(rows[0]) - 1)]]
    for number, row in enumerate(rows):
        lines.append([f"**{text(value)}**" if (number, key) in bold else text(value) for key, value in row.items()])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latex_table(rows: Rows, digits: int = TABLE_DIGITS, bold: Cells = ()) -> str:
    """A `tabular` with the rules of the package booktabs."""

    def text(value: object) -> str:
        return _MINUS.sub("$-$", "".join(_IN_LATEX.get(sign, sign) for sign in cell(value, digits)))

    def line(texts: Sequence[str]) -> str:
        return " & ".join(texts) + r" \\"

    body = [
        line([rf"\textbf{{{text(value)}}}" if (number, key) in bold else text(value) for key, value in row.items()])
        for number, row in enumerate(rows)
    ]
    start, header = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", line(list(map(text, rows[0])))
    return "\n".join([start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
