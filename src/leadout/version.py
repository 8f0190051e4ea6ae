"""Which Leadout this is, and the versions of other packages.

The build reads `VERSION`, and runs this file to record the commit. It imports nothing of ours.
"""

import functools
import subprocess
from importlib import metadata
from pathlib import Path

VERSION = "0.3.0"


@functools.cache
def commit() -> str | None:
    """It ends in `-dirty` if tracked files had changes. `None` if the source had no `.git`.

    A checkout may move on under a running server, so the first answer stays.
    """
    package = Path(__file__).parent
    if (recorded := package / "commit.txt").exists():
        return recorded.read_text().strip() or None
    return checked_out(package.parents[1])


def checked_out(root: Path) -> str | None:
    """A repository that lies further up is someone else's."""
    if not (root / ".git").exists():
        return None
    describe = ["describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        done = subprocess.run(
            ["git", "--git-dir=.git", *describe], cwd=root, capture_output=True, text=True
        )
    except OSError:  # as in a container without git
        return None
    return done.stdout.strip() or None


def full_version() -> str:
    return f"{VERSION} (commit {commit()})" if commit() else VERSION


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


if __name__ == "__main__":
    print(commit() or "")
