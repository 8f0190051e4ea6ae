"""The real model and the real text that tests and benchmarks share."""

import inspect
import statistics
import textwrap
from pydoc_data.topics import topics

from leadout.checkpoints.locate import locate

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def granite_folder():
    source = locate(GRANITE)
    source.fetch_weights()
    return source.folder


def prose():
    """Chapters of the language reference that ships with Python."""
    return "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))


def code():
    return inspect.getsource(textwrap) + inspect.getsource(statistics)
