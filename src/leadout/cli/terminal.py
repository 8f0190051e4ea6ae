"""Logs and progress. Both go to standard error, which leaves standard output to results."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from leadout.config.engine import EngineOptions
from leadout.engine.interface import Engine

log = logging.getLogger(__name__)

_PLAIN_STEPS = 4


class _StandardError(logging.Handler):
    """Looks the stream up for each record, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:  # as in every handler: a failure to log must not reach the caller
            self.handleError(record)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("leadout"), _StandardError()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def load_with_progress(options: EngineOptions) -> Engine:
    # Imported late: it brings in torch, which --help and --dry-run should not wait for.
    from leadout.loader.load import load_engine

    with loading_progress(Console(stderr=True)) as report:
        return load_engine(options, report)


@contextmanager
def loading_progress(
    console: Console, label: str = "Loading weights"
) -> Iterator[Callable[[int, int], None]]:
    """A function of (done bytes, total bytes) that draws a bar, or logs a few lines."""
    if not console.is_interactive:
        yield _plain_progress(label)
        return
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(label, *columns, console=console, transient=True)
    task = bar.add_task("")

    def report(done_bytes: int, total_bytes: int) -> None:
        bar.update(task, completed=done_bytes, total=total_bytes)
        # The bar shows only while weights load, so that it never fights a download's bars.
        if done_bytes < total_bytes:
            bar.start()
        else:
            bar.stop()

    try:
        yield report
    finally:
        bar.stop()


def _plain_progress(label: str) -> Callable[[int, int], None]:
    last_step = 0

    def report(done_bytes: int, total_bytes: int) -> None:
        nonlocal last_step
        step = _PLAIN_STEPS * done_bytes // max(total_bytes, 1)
        if step != last_step:
            log.info("%s: %.2f of %.2f GB", label, done_bytes / 1e9, total_bytes / 1e9)
        last_step = step

    return report
