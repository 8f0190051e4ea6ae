"""Failures whose message is written for the user: it names the cause and, if any, the remedy."""


class LeadoutError(Exception):
    """Base of every error that is reported without a traceback."""


class CheckpointError(LeadoutError):
    """A model or drafter is missing, damaged or of a kind that is not supported."""


class OptionError(LeadoutError):
    """A start-up option is invalid, or cannot be honoured on this machine."""


class RequestError(LeadoutError):
    """A request is invalid. Other requests are unaffected."""


class OverloadedError(LeadoutError):
    """The engine cannot take the request now: its queue is full, or it is shutting down."""
