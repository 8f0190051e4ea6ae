"""Each route's other paths: under `--root-path`, and with or without `/v1`."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_VERSIONED = frozenset({"chat", "completions", "messages", "models", "responses"})


def route_path(path: str, root: str) -> str:
    """A proxy may or may not have taken off the root."""
    if path.startswith(f"{root}/"):
        path = path.removeprefix(root)
    if path == "/v1/health":
        return "/health"
    return f"/v1{path}" if path[1:].partition("/")[0] in _VERSIONED else path


class Paths:
    """The outermost layer, so that the others know each route by one path."""

    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app = app
        self._root = root

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._root and scope["path"] == self._root:
            # The page's links are relative.
            await RedirectResponse(f"{self._root}/")(scope, receive, send)
        else:
            await self._app({**scope, "path": route_path(scope["path"], self._root)}, receive, send)
