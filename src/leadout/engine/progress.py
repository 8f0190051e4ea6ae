"""Saying how far a long prefill has come, so that it does not look like a hang."""

import logging
import weakref

from leadout.engine.job import Job

log = logging.getLogger(__name__)

_REPORT_SECONDS = 10.0


class PrefillProgress:
    def __init__(self) -> None:
        # The tokens and seconds since each job's last report.
        self._unreported = weakref.WeakKeyDictionary[Job, tuple[int, float]]()

    def note(self, job: Job, rows: int, seconds: float) -> None:
        """A round of `seconds` has computed `rows` beyond `job.computed`."""
        earlier_rows, earlier_seconds = self._unreported.pop(job, (0, 0.0))
        done, total = job.computed + rows, len(job.tokens)
        if done == total:
            return
        rows, seconds = rows + earlier_rows, seconds + earlier_seconds
        if seconds < _REPORT_SECONDS:
            self._unreported[job] = rows, seconds
            return
        log.info(
            "%sPrefill: %s of %s tokens (%d%%, %s cached), at %.0f tok/s",
            job.request.tag,
            f"{done:,}",
            f"{total:,}",
            100 * done // total,
            f"{job.cached_tokens or 0:,}",
            rows / seconds,
        )
