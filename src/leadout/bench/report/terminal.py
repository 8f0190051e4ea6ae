"""Reports for a terminal or a log."""

from collections.abc import Sequence

from rich import box, table
from rich.console import Console
from rich.text import Text

from leadout.bench.report.blocks import Section, Table
from leadout.bench.text import printable

_PIPE_WIDTH = 200


def show(sections: Sequence[Section]) -> None:
    """Strings go in as `Text`, in which rich reads no markup."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for section in sections:
        console.print(_text(section.title, "bold"))
        for content in (content for content in section.tables if content.rows):
            console.print(_table(content))
            if content.caption:
                console.print(_text(content.caption, "dim"), soft_wrap=True)
            console.print()
        for finding in section.findings:
            console.print(_text(f"- {finding}"), soft_wrap=True)
        for note in section.notes:
            console.print(_text(f"Note: {note}", "yellow"), soft_wrap=True)
        if section.findings or section.notes:
            console.print()


def _table(content: Table) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(content.header):
        # Folding loses nothing, where rich's default would cut a figure short.
        grid.add_column(
            _text(name),
            justify="left" if index < content.text_columns else "right",
            overflow="fold",
        )
    for row in content.rows:
        grid.add_row(*map(_text, row))
    return grid


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
