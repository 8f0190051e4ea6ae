"""Leadout: an inference server for quantised mixture-of-experts models.

The names below are the public Python API. Every module under this package is internal.
"""

from typing import TYPE_CHECKING

from leadout.errors import LeadoutError

if TYPE_CHECKING:
    from leadout.api import Completion, Model, load

__all__ = ["Completion", "LeadoutError", "Model", "load"]


def __getattr__(name: str) -> object:
    """Imports the API on first use, so that commands without a model start at once."""
    if name not in __all__:
        raise AttributeError(f"module 'leadout' has no attribute {name!r}")
    from leadout import api

    return getattr(api, name)
