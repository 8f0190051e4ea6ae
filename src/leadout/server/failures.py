"""What a client is told when its request fails."""

import logging
import re

from leadout.errors import LeadoutError, OverloadedError, RequestError

log = logging.getLogger(__name__)

# The words by which messages speak of a field, besides names that hold an underscore.
_SUBJECTS = {
    **{name: name for name in ("temperature", "seed", "stop", "suffix", "logprobs", "input")},
    **dict.fromkeys(("prompt", "prompts", "token", "tokens"), "prompt"),
    **dict.fromkeys(("message", "messages", "conversation", "template", "text"), "messages"),
    **dict.fromkeys(("tool", "tools", "namespaces"), "tools"),
    **dict.fromkeys(("grammar", "schema", "format"), "the output format"),
    "body": "the body",
}


class Failure(LeadoutError):
    """A failure with its HTTP status. Each protocol has its own shape for one."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        kind: str | None = None,
    ) -> None:
        """`kind` is the error's type, where that does not follow from the status."""
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.kind = kind

    def for_log(self) -> str:
        """A refusal of the body may quote any of it, so only its code and its field are logged."""
        if self.status != 400 and self.param is None:
            return repr(str(self)[:300])
        # The client may have chosen the names further down the path.
        named = re.match(r"\w+", self.param or "")
        field = named[0] if named else _subject(str(self))
        return (self.code or "invalid_request") + (f" in {field}" if field else "")

    @classmethod
    def of(cls, error: Exception, request_id: str) -> "Failure":
        if isinstance(error, Failure):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error))
        if isinstance(error, OverloadedError):
            return cls(503, str(error), code="overloaded")
        if isinstance(error, LeadoutError):
            return cls(500, str(error))
        log.error("[%s] The request failed unexpectedly", request_id, exc_info=error)
        return cls(500, "the server failed on this request; its log has the details")


class PromptTooLong(Failure):
    def __init__(self, tokens: int, max_model_len: int, *, is_estimate: bool = False) -> None:
        length = "about " * is_estimate + str(tokens)
        # Agents compact their history when they recognise one of these two phrasings, or the code.
        super().__init__(
            400,
            f"prompt is too long: {length} tokens > {max_model_len - 1} maximum; this model's "
            f"maximum context length is {max_model_len} tokens, including the reply",
            code="context_length_exceeded",
        )
        self.tokens = tokens


def _subject(message: str) -> str | None:
    """The first field that a message speaks of. What it quotes of the request comes after these."""
    own_words = re.findall(r"\w+", re.split(r"""[:"]|\B'""", message, maxsplit=1)[0])
    return next((_SUBJECTS.get(w, w) for w in own_words if w in _SUBJECTS or "_" in w), None)


def unknown_id(
    status: int, subject: str, given: str, *, code: str | None = None, param: str | None = None
) -> Failure:
    # Clients match OpenAI's wording, and then send the whole history.
    message = (
        f"{subject} with id '{given:.200}' not found. It was not stored, or it has been deleted "
        "or has expired; send the conversation itself"
    )
    return Failure(status, message, code=code, param=param, kind="invalid_request_error")
