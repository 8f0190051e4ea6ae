"""A failure in each vendor's shape."""

from typing import Any

from leadout.server.failures import Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def openai_error(failure: Failure) -> dict[str, Any]:
    return {"error": {**_described(failure), "param": failure.param, "code": failure.code}}


def anthropic_error(failure: Failure) -> dict[str, Any]:
    return {"type": "error", "error": _described(failure)}


def _described(failure: Failure) -> dict[str, Any]:
    kind = failure.kind or _TYPES.get(failure.status, "invalid_request_error")
    return {"type": kind, "message": str(failure)}
