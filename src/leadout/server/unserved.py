"""The answer to a request for which there is no route."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from leadout.server.failures import Failure


class _NotServed(Failure):
    def for_log(self) -> str:
        return "no such route"


async def no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = [route for route in request.app.routes if not route.path.startswith("/page/")]
    asked = request.scope["path"]
    if near := [route for route in routes if route.path_regex.match(asked)]:
        methods = " or ".join(min(route.methods) for route in near)
        remedy = f"use {methods}"
    else:
        served = ", ".join(f"{min(route.methods)} {route.path_format}" for route in routes)
        remedy = (
            "Leadout generates text with one model, and has neither embeddings nor Ollama's API. "
            f"It serves {served}"
        )
    message = f"{request.method} {asked:.200} is not served here; {remedy}"
    raise _NotServed(error.status_code, message)
