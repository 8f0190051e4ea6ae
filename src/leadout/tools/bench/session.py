"""One run of a benchmark: its server, its result, and the file that keeps up with it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from leadout.tools.bench import files
from leadout.tools.bench.client import Client
from leadout.tools.bench.reply import TimedReply
from leadout.tools.bench.results import Result, Sample
from leadout.tools.bench.sizing import Messages, Sizer
from leadout.tools.bench.text import ends_in_cycle, printable

R = TypeVar("R", bound=Result)
T = TypeVar("T")

# Nine digits are the same number of tokens, whichever they are, in nearly every vocabulary.
NONCE_DIGITS = 9
# A template's opening tokens precede the nonce, and may be cached.
CACHED_OPENING_TOKENS = 64
_WARM_UP = "Name three rivers and say where each of them meets the sea."
_WARM_UP_TOKENS = 16


class Progress(Protocol):
    def expect(self, samples: int) -> None: ...

    def advance(self, line: str) -> None: ...


@dataclass
class Session(Generic[R]):
    client: Client
    result: R
    path: Path
    progress: Progress
    # Lies over each request. A member that is None takes that field out.
    extra_body: Mapping[str, Any]
    samples: int = 0
    first_error: str | None = None
    sizer: Sizer = field(init=False)

    def __post_init__(self) -> None:
        self.sizer = Sizer(self.client, self.result.server, self.note)

    async def ask(
        self, messages: Messages, overriding: Mapping[str, Any] | None = None, /, **fields: Any
    ) -> TimedReply:
        """`extra_body` lies over `fields`, and `overriding` over both."""
        server = self.result.server
        body = {"model": server.model, "messages": messages, **fields}
        # Strict servers refuse this field, and llama-server ignores it.
        if server.engine in ("leadout", "vllm"):
            body["return_token_ids"] = True
        reply = await self.client.chat(overlaid(overlaid(body, self.extra_body), overriding or {}))
        for name in reply.without_effect:
            # Every request carries this one, and a model that does not think never reads it.
            if not name.endswith("enable_thinking"):
                self.note(f"The server says that {name} has no effect.")
        return reply

    async def warm_up(self) -> None:
        """On unrelated text, so that no sample pays for first use or finds its prompt cached."""
        messages = [{"role": "user", "content": _WARM_UP}]
        await self.ask(messages, max_tokens=_WARM_UP_TOKENS, temperature=0)

    def note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def record(self, sample: Sample, name: str, outcome: str, *, save: bool = True) -> None:
        """Call it once the sample is in the result."""
        self.samples += 1
        self.result.failed_requests += sample.error is not None
        self.first_error = self.first_error or sample.error
        if save:
            self.save()
        self.progress.advance(printable(f"{name}: {sample.error or outcome}"))

    def save(self) -> None:
        files.write(self.path, files.as_json(self.result.model_dump()))


def nonce() -> str:
    return f"{secrets.randbelow(10**NONCE_DIGITS):0{NONCE_DIGITS}}"


def reply_notes(reply: TimedReply) -> list[str]:
    """What makes a reply's decode rate unknown, or not to be trusted."""
    notes = [f"No decode rate: {reply.why_no_rate}"] if reply.why_no_rate else []
    if ends_in_cycle(reply.reasoning + reply.content):
        notes.append("The reply fell into a cycle, which flatters speculation")
    return notes


def overlaid(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge member by member, and None removes one."""
    merged = dict(base)
    for name, value in over.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = overlaid(merged[name], value)
        else:
            merged[name] = value
    return merged


async def for_each(items: Iterable[T], job: Callable[[T], Awaitable[None]], workers: int) -> None:
    queue = iter(items)

    async def work() -> None:
        for item in queue:
            await job(item)

    await together([work() for _ in range(workers)], asyncio.FIRST_EXCEPTION)


async def together(jobs: Iterable[Coroutine[Any, Any, None]], until: str) -> None:
    """Cancels what is left, and raises a failure as it is, where a `TaskGroup` would wrap it."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
