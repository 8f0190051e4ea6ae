"""What a failed request to the Hub means, and when it may be repeated.

The Hub's client wraps most answers in an error that blames the connection, so the causes are read.
"""

import json
from collections.abc import Iterator
from http import HTTPStatus

from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

NOT_THE_HUB = "something other than the Hub answered; sign in to the network or check the proxy"


def explain(error: BaseException, revision: str | None, *, may_be_folder: bool = False) -> str:
    """`may_be_folder` says that the name could as well be a mistyped path."""
    answer = _answer(error)
    if isinstance(answer, errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub and run `hf auth login`"
    if isinstance(answer, errors.RevisionNotFoundError):
        return f"it has no revision {revision}"
    if isinstance(answer or error, errors.RepositoryNotFoundError | errors.HFValidationError):
        problem = "the Hub has no such repository that you may read"
    else:
        problem = _refusal(answer) if answer else _failure(error)
    return f"there is no such folder, and {problem}" if may_be_folder else problem


def seconds_to_retry(error: BaseException) -> int | None:
    """Where the Hub limits the rate of requests, and says for how long."""
    answer = _answer(error)
    if not answer or answer.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return None
    headers = answer.response.headers
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "").strip()
    return int(after) if after.isdecimal() else None


def _refusal(answer: errors.HfHubHTTPError) -> str:
    status = answer.response.status_code
    said = _first_line(answer.server_message or answer.response.reason_phrase)
    reply = f"({status}: {said})" if said else f"({status})"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        seconds = seconds_to_retry(answer)
        when = "later" if seconds is None else f"in {seconds:,} seconds"
        return (
            f"the Hub limits your requests {reply}; try again {when}, "
            "or raise the limit with `hf auth login`"
        )
    if status == HTTPStatus.UNAUTHORIZED:
        return f"the Hub wants a valid token {reply}; correct HF_TOKEN or run `hf auth login`"
    if status == HTTPStatus.FORBIDDEN:
        return (
            f"the Hub denies access {reply}; accept the repository's terms, and use a token "
            "that may read gated repositories"
        )
    if status == HTTPStatus.NETWORK_AUTHENTICATION_REQUIRED:
        return NOT_THE_HUB
    return f"the Hub answered with an error {reply}"


def _failure(error: BaseException) -> str:
    causes = list(_causes(error))
    if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes):
        return "HF_HUB_OFFLINE is set, so the Hub is not asked"
    if any(isinstance(each, json.JSONDecodeError | errors.FileMetadataError) for each in causes):
        return NOT_THE_HUB
    # Each major release of the client has an HTTP library of its own, with the same names.
    for cause in causes:
        if any(kind.__name__ == "TransportError" for kind in type(cause).__mro__):
            return f"{constants.ENDPOINT} is out of reach ({_first_line(str(cause))})"
    return _first_line(str(error))


def _answer(error: BaseException) -> errors.HfHubHTTPError | None:
    return next((each for each in _causes(error) if isinstance(each, errors.HfHubHTTPError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _first_line(text: str) -> str:
    return "".join(filter(str.isprintable, text.strip().partition("\n")[0])).rstrip(".")
