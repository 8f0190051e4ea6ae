"""A benchmark's run, from the first connection to the report."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from leadout.errors import LeadoutError
from leadout.tools.bench import files
from leadout.tools.bench.client import Client
from leadout.tools.bench.discovery import discover
from leadout.tools.bench.endpoint import Endpoint
from leadout.tools.bench.report import terminal
from leadout.tools.bench.report.blocks import Section
from leadout.tools.bench.session import R, Session
from leadout.tools.bench.text import masked, printable

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 1800

# Takes results by their names, and the names' colours.
_Report = Callable[[Mapping[str, R], Mapping[str, int]], Section]


def conduct(
    given: Mapping[str, Any],
    result_type: type[R],
    options: Mapping[str, Any],
    measure: Callable[[Session[R]], Coroutine[Any, Any, None]],
    section: _Report[R],
    companions: Sequence[str] = (),
) -> R:
    """Whatever ends the run, its samples are saved and reported before the failure is raised."""
    endpoint = Endpoint.parse(given["url"], given["api_key"])
    kind, extra_body = result_type.model_fields["kind"].default, given.get("extra_body", {})
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        client = Client(endpoint, given.get("timeout", _TIMEOUT_SECONDS))
        stack.callback(lambda: runner.run(client.close()))
        server = runner.run(discover(client, given.get("model")))
        result = result_type(
            kind=kind,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            label=given.get("label"),
            server=server,
            options=dict(options),
            extra_body=masked(extra_body, endpoint.secrets),
        )
        output = Path(given["output"]) if "output" in given else None
        bar = _Progress()
        session = Session(client, result, files.claim(output, kind, companions), bar, extra_body)
        try:
            log.info("%s", printable(f"Measuring {server.model} on {server.engine or server.url}"))
            runner.run(measure(session))
            result.complete = True
        except (LeadoutError, KeyboardInterrupt) as error:
            result.stopped_because = str(error) or "it was interrupted"
            raise
        finally:
            bar.stop()
            if session.samples:
                _finish(session, None if given.get("json") else section)
            else:
                session.path.unlink(missing_ok=True)
    if failed := result.failed_requests:
        raise LeadoutError(f"{failed} of {session.samples} requests failed: {session.first_error}")
    return result


def _finish(session: Session[R], section: _Report[R] | None) -> None:
    """A full disk does not cost the report, nor a closed pipe the file."""
    try:
        session.save()
        log.info("The result is in %s", session.path)
    finally:
        if section:
            terminal.show([section({"": session.result}, {"": 0})])
        else:
            print(files.as_json(session.result.model_dump()), end="")


class _Progress:
    """A line for each sample, and on a terminal a bar below them."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            # Drawing takes the interpreter from the thread that times the tokens.
            refresh_per_second=2,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("")
        self._done = self._total = 0

    def expect(self, samples: int) -> None:
        self._total = samples
        self._bar.update(self._task, total=samples)
        self._bar.start()

    def advance(self, line: str) -> None:
        self._done += 1
        self._bar.advance(self._task)
        log.info("[%d/%d] %s", self._done, self._total, line)

    def stop(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
