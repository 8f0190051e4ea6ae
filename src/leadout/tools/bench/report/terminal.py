"""Reports for a terminal or a log."""

from collections.abc import Sequence

from rich import box, table
from rich.console import Console
from rich.text import Text

from leadout.tools.bench.report.blocks import Section, Table
from leadout.tools.bench.text import printable

_PIPE_WIDTH = 200


def show(sections: Sequence[Section]) -> None:
    """Strings go in as `Text`, in which rich reads no markup."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    with console.capture() as capture:
        _draw(sections, console)
    # A terminal that is not UTF-8 gets the nearest that it can show.
    text = (
        capture.get().replace("\N{EN DASH}", "-") if console.options.ascii_only else capture.get()
    )
    print(text.encode(console.encoding, "replace").decode(console.encoding), end="")


def _draw(sections: Sequence[Section], console: Console) -> None:
    for section in sections:
        console.print(_text(section.title, "bold"))
        for content in (content for content in section.tables if content.rows):
            console.print(_table(content, console.width))
            if content.caption:
                console.print(_text(content.caption, "dim"), soft_wrap=True)
            console.print()
        for finding in section.findings:
            console.print(_text(f"- {finding}"), soft_wrap=True)
        for note in section.notes:
            console.print(_text(f"Note: {note}", "yellow"), soft_wrap=True)
        if section.findings or section.notes:
            console.print()


def _table(content: Table, width: int) -> table.Table:
    """Short of room, the gaps narrow first, then the headings wrap, and at last the names."""
    columns = list(zip(content.header, zip(*content.rows, strict=True), strict=True))
    tight = sum(max(map(len, (name, *cells))) + 2 for name, cells in columns) - 2 > width
    grid = table.Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=0 if tight else (0, 1, 0, 0),
    )
    # Folding loses nothing, where rich's default would cut a cell short.
    for name, _ in columns[: content.text_columns]:
        grid.add_column(_text(name), overflow="fold")
    for name, cells in columns[content.text_columns :]:
        least = max(map(len, (*name.split(), *cells))) if tight else None
        grid.add_column(_text(name), justify="right", overflow="fold", width=least)
    for row in content.rows:
        grid.add_row(*map(_text, row))
    return grid


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
