"""`leadout ps`."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from leadout.cli.flags import values
from leadout.cli.flags.bench import API_KEY, with_exported_key
from leadout.cli.flags.parser import Flag, Parser
from leadout.errors import LeadoutError, OptionError
from leadout.tools.bench.endpoint import Endpoint

SUMMARY = "List a server's running requests, end one, or make one answer now."

_DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_SECONDS = 30
_URL = Flag("URL", help=f"the server (default {_DEFAULT_URL})", takes="optional")
_FLAGS = (
    Flag("--end", help="end the request with this id"),
    Flag("--answer", help="close the reasoning of the request with this id, so that it answers"),
    Flag("--of", help="the name of that request's key, if several keys use its id"),
    API_KEY,
    Flag("--json", values.boolean, "print JSON"),
)
_HEADER = ("Id", "Key", "Phase", "Age", "Prompt", "Cached", "Reply", "Tokens/s")


def parser() -> Parser:
    return Parser("leadout ps", SUMMARY, {"options": _FLAGS}, [_URL])


def run(words: Sequence[str]) -> None:
    from leadout.tools.bench.report import terminal
    from leadout.tools.bench.report.blocks import Section, Table

    given = with_exported_key({"url": _DEFAULT_URL} | parser().parse(words).settings())
    if "end" in given and "answer" in given:
        raise OptionError("give either --end or --answer")
    chosen = given.get("end", given.get("answer"))
    if chosen == "":
        raise OptionError("give the id of a request, as `leadout ps` lists it")
    reply = asyncio.run(_ask(given, chosen))
    try:
        answer = json.loads(reply)
        rows = [] if chosen else list(map(_row, answer["requests"]))
    except (ValueError, LookupError, TypeError):
        raise LeadoutError("that server does not list its requests as Leadout does") from None
    if given.get("json"):
        print(json.dumps(answer, indent=2))
    elif chosen:
        print(f"Ended {chosen}." if "end" in given else f"Asked {chosen} to answer now.")
    elif rows:
        terminal.show([Section("Requests", [Table(_HEADER, rows, text_columns=3)])])
    else:
        print("No request is running.")


async def _ask(given: Mapping[str, Any], chosen: str | None) -> bytes:
    from leadout.tools.bench.client import Client

    endpoint = Endpoint.parse(given["url"], given["api_key"])
    if "of" in given:
        endpoint = replace(endpoint, query=(*endpoint.query, ("key", given["of"])))
    url = f"{endpoint.root}/requests" + (f"/{quote(chosen, safe='')}" if chosen else "")
    client = Client(endpoint, _TIMEOUT_SECONDS)
    try:
        if "answer" in given:
            return await client.fetch(f"{url}/answer", {})
        return await client.fetch(url, method="DELETE" if chosen else "GET")
    finally:
        await client.close()


def _row(request: Mapping[str, Any]) -> list[str]:
    prompt, speed = f"{request['prompt_tokens']:,}", request["tokens_per_second"]
    if request["phase"] == "prefill":
        prompt = f"{request['computed_tokens']:,} of {prompt}"
    return [
        *(str(request[name]) for name in ("id", "key", "phase")),
        f"{request['age_seconds']:.0f} s",
        prompt,
        *(f"{request[name]:,}" for name in ("cached_tokens", "completion_tokens")),
        "" if speed is None else f"{speed:.1f}",
    ]
