"""The page at `/`: its files, which hold no data and need no key, and its live figures."""

import time
from collections import deque
from importlib.resources import files
from typing import Any

from fastapi import Request, Response

from leadout.engine.interface import Engine, GuardEvent
from leadout.server.protocols.base import json_response

STATUS_PATH = "/page/status"

_SCRIPTS = (
    *("api", "composer", "copy", "dom", "figures", "inline", "main", "markdown", "requests"),
    *("results", "scroller", "settings", "storage", "turn", "warnings"),
)
# By path, each file's name and type.
FILES = {
    "/": ("index.html", "text/html"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/page/{name}.css": (f"{name}.css", "text/css") for name in ("base", "chat", "figures")},
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    # The last rule makes the browser refuse any string as markup, whatever the scripts do.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "trusted-types 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
_EVENTS_SHOWN = 3


class Page:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._model = model
        folder = files("leadout.server") / "static"
        self._files = {
            path: ((folder / name).read_bytes(), media_type)
            for path, (name, media_type) in FILES.items()
        }
        self._events = deque[dict[str, Any]](maxlen=_EVENTS_SHOWN)

    def note(self, event: GuardEvent) -> None:
        self._events.appendleft({"time": time.time(), "text": str(event)})

    async def file(self, request: Request) -> Response:
        content, media_type = self._files[request.scope["path"]]
        return Response(content, headers=_HEADERS, media_type=media_type)

    async def status(self, request: Request) -> Response:
        info, stats = self._engine.info, self._engine.stats()
        drafts, positions = stats.speculation.total(), range(info.max_draft_tokens)
        figures = {
            "model": self._model,
            "drafters": info.drafters,
            "max_draft_tokens": info.max_draft_tokens,
            "drafted_per_position": list(map(drafts.drafted_at, positions)),
            "accepted_per_position": list(map(drafts.accepted_at, positions)),
            "running": stats.running,
            "waiting": stats.waiting,
            "max_model_len": info.max_model_len,
            "cache_usage": stats.cache_usage,
            "prefix_queried_tokens": stats.prefix_queried_tokens,
            "prefix_hit_tokens": stats.prefix_hit_tokens,
            "prefix_disk_hit_tokens": stats.prefix_disk_hit_tokens if info.has_disk_cache else None,
            "slow_tier": info.slow_tier,
            "expert_reads": stats.expert_reads,
            "expert_misses": stats.expert_misses,
            "memory_plan": dict(info.memory_plan),
            "drafter_warning": stats.drafter_warning,
            "loop_events": list(self._events),
        }
        return json_response(figures, headers={"cache-control": "no-store"})
