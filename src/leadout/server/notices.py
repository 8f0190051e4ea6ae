"""Telling the client, and once the log, what was wrong with a request that is served anyway."""

import logging
from urllib.parse import quote

from leadout.server.requests import PreparedRequest

log = logging.getLogger(__name__)

WITHOUT_EFFECT_HEADER = "x-leadout-without-effect"
DROPPED_REASONING_HEADER = "x-leadout-turns-without-reasoning"
RESTORED_HEADER = "x-leadout-turns-restored"

# Clients choose the names, so what is kept and echoed of them is bounded.
_MAX_NAME_LENGTH = 64
_MAX_NAMES_IN_HEADER = 32
_MAX_NAMES_LOGGED = 256


class Notices:
    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._logged_dropped_reasoning = False

    def headers(self, prepared: PreparedRequest, request_id: str) -> dict[str, str]:
        headers = {}
        names = [
            quote(name, safe="=")[:_MAX_NAME_LENGTH]
            for name in prepared.without_effect[:_MAX_NAMES_IN_HEADER]
        ]
        if names:
            headers[WITHOUT_EFFECT_HEADER] = ", ".join(names)
        new = [name for name in names if name not in self._logged]
        if new and len(self._logged) < _MAX_NAMES_LOGGED:
            self._logged.update(new)
            log.warning("[%s] Request fields that have no effect: %s", request_id, ", ".join(new))
        if prepared.turns_restored:
            headers[RESTORED_HEADER] = str(prepared.turns_restored)
        if turns := sum(prompt.turns_without_reasoning for prompt in prepared.prompts):
            headers[DROPPED_REASONING_HEADER] = str(turns)
            if not self._logged_dropped_reasoning:
                self._logged_dropped_reasoning = True
                log.warning(
                    "[%s] A request replays earlier assistant turns without their reasoning (%d), "
                    "and it was not restored. The model then tends to stop thinking and the prefix "
                    "cache misses; have the client send back `reasoning` or `reasoning_content`",
                    request_id,
                    turns,
                )
        return headers
