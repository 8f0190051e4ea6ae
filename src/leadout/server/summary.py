"""What the log says of a generation: enough to tell why it was slow, and none of its text."""

import time

from leadout.errors import OverloadedError, RequestError
from leadout.server.failures import Failure
from leadout.server.generation import Generation


def summary(generation: Generation) -> str:
    usage, arrived_at = generation.usage, generation.origin.arrived_at
    parts = [f"{usage.prompt_tokens} prompt tokens{_cached(generation)}"]
    if restored := generation.prepared.turns_restored:
        parts.append(f"{restored} turns restored")
    started_at = generation.admitted_at or generation.first_token_at or time.monotonic()
    parts.append(f"waited {started_at - arrived_at:.2f} s")
    if generation.first_token_at:
        parts.append(f"first token after {generation.first_token_at - arrived_at:.2f} s")
    # On the engine's clock, since a short reply may reach this thread all at once.
    seconds = sum(ending.finish.decode_seconds for ending in generation.endings)
    speed = (
        f" at {usage.decoded_tokens / seconds:.1f} tok/s" if usage.decoded_tokens * seconds else ""
    )
    parts.append(f"{usage.completion_tokens} generated{speed}")
    if (drafts := usage.speculation.total()).drafted:
        parts.append(f"{drafts.accepted} of {drafts.drafted} drafts accepted")
    return ", ".join([*parts, f"ended: {_cause(generation)}"])


def _cached(generation: Generation) -> str:
    statuses = [status for status, _ in generation.prompt_statuses]
    if generation.first_token_at is None and generation.admitted_at is None:
        return ""
    cached = generation.usage.cached_tokens or sum(each.cached_tokens or 0 for each in statuses)
    if (parted_at := statuses[0].parted_at) is None:
        return f" ({cached} cached)"
    return f" ({cached} cached; it parts from a cached conversation near token {parted_at})"


def _cause(generation: Generation) -> str:
    match generation.error:
        case Failure() | OverloadedError() as error:
            return str(error)
        case RequestError():  # a grammar's error may quote the reply
            return "its output format could not be followed"
        case None if generation.finished:
            return "/".join(dict.fromkeys(ending.reason for ending in generation.endings))
        case None:
            return "the client left"
    return "the engine failed"
