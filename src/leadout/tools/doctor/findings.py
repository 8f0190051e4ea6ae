"""What the checks report."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from leadout.errors import CheckpointError, RequestError, UnsupportedTypeError

Subject = Literal["model", "drafter"]
Severity = Literal["fault", "warning"]

DOWNLOAD_AGAIN = "download or export the checkpoint again"
_MOST_EXAMPLES = 3


@dataclass(frozen=True)
class Finding:
    # A fault breaks some engine or its speculation. A warning may, depending on how it is run.
    severity: Severity
    code: str
    subject: Subject
    problem: str
    remedy: str


@dataclass
class Chart:
    """The findings on one checkpoint."""

    subject: Subject
    findings: list[Finding] = field(default_factory=list)
    # Advice that holds for a sound checkpoint too, and what could not be checked.
    notes: list[str] = field(default_factory=list)

    def fault(self, code: str, problem: str, remedy: str) -> None:
        self._add(Finding("fault", code, self.subject, problem, remedy))

    def warn(self, code: str, problem: str, remedy: str) -> None:
        self._add(Finding("warning", code, self.subject, problem, remedy))

    def has(self, *codes: str) -> bool:
        """Whether there is a fault with one of these codes."""
        return any(found.code in codes and found.severity == "fault" for found in self.findings)

    @contextmanager
    def checking(self, code: str, remedy: str) -> Iterator[None]:
        """A reader's refusal becomes a fault, and ends this check alone."""
        try:
            yield
        except (CheckpointError, RequestError) as error:
            # Such messages give their own remedy, if they have one, after a semicolon.
            problem, _, own = str(error).partition("; ")
            if isinstance(error, UnsupportedTypeError):
                code, problem = (
                    "unsupported",
                    f"{problem} (the file may be sound, and other engines may read it)",
                )
            self.fault(code, problem, own or remedy)

    def _add(self, finding: Finding) -> None:
        """Several checks may stumble over one bad key."""
        if all(finding.problem != found.problem for found in self.findings):
            self.findings.append(finding)


def examples(names: Collection[str]) -> str:
    shown = list(names)[:_MOST_EXAMPLES]
    rest = len(names) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
