"""Reports for a forum post."""

import re
from collections.abc import Iterable, Sequence

from leadout.tools.bench.report.blocks import Section, Table
from leadout.tools.bench.text import printable

# Inline markup, what would become a link, a mention or an emoji, and what would open a block.
_MARKUP = re.compile(
    r"[\\`*_\[\]<>|&~#$@]|:(?=\S)|(?<=www)\.|^[-+=](?=\s|[-+=]|$)|^(\d+)([.)])(?=\s|$)",
    re.IGNORECASE,
)


def render(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"### {_text(section.title)}")
        for table in (table for table in section.tables if table.rows):
            blocks += [_table(table), _text(table.caption)]
        lines = [*section.findings, *(f"Note: {note}" for note in section.notes)]
        blocks.append("\n".join(f"- {_text(line)}" for line in lines))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(table: Table) -> str:
    rules = ["---" if at < table.text_columns else "---:" for at in range(len(table.header))]
    rows: list[Iterable[str]] = [map(_text, table.header), rules]
    rows += [map(_text, row) for row in table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(text: str) -> str:
    return _MARKUP.sub(lambda m: f"{m[1]}\\{m[2]}" if m[1] else f"\\{m[0]}", printable(text))
