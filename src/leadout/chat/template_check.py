"""Text that stands in a chat template's place. Jinja renders it, without any of the messages."""

import re
from collections.abc import Container

from leadout.text_files import LFS_POINTER, is_lfs_pointer

_WEB_PAGE = re.compile(r"\s*<(!doctype\s+html|html)[\s>]", re.IGNORECASE)


def impostor(source: str, variables: Container[str] = ("messages",)) -> str | None:
    """Why it is no template, as a phrase to follow its name. `variables` are those it reads."""
    if is_lfs_pointer(source):
        return LFS_POINTER
    # The page that shows a template holds its tags too.
    if _WEB_PAGE.match(source):
        return "is a saved web page; download the raw file"
    if source and "messages" not in variables:
        return (
            f"never reads the messages, and begins with {source.strip()[:40]!r}; "
            "if that is the error of a download, download it again"
        )
    return None
