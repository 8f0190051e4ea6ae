"""One agent's conversation: what the model says to each request, and whether the request passes."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import httpx

from leadout.engine.interface import Request
from support.scripted import ScriptedEngine
from tests.clients.agents import IMAGE_BASE64, Agent, Step

PAGE_TOKENS = 32
MIN_SHARE = 0.95
# Enough to fill the context twice over.
MAX_CHAPTERS = 50
# Codex cuts a tool's output short at 10,000 bytes.
CHAPTER_LINES = 170


@dataclass(frozen=True)
class Turn:
    request: Request
    prompt: str
    images: int
    # The model's reply to it.
    reasoning: str
    step: Step


def reusable_share(earlier: Request, later: Request) -> float:
    """How much of the earlier prompt the prefix cache can give to the later one."""
    if earlier.cache_salt != later.cache_salt:
        return 0.0
    pairs = zip(earlier.prompt, later.prompt, strict=False)
    common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return (common - common % PAGE_TOKENS) / len(earlier.prompt)


class Conversation:
    def __init__(
        self, agent: Agent, engine: ScriptedEngine, server: httpx.Client, keep: Path
    ) -> None:
        self.faults: list[str] = []
        self.judged_shares: list[float] = []
        self._agent = agent
        self._engine = engine
        self._server = server
        self._keep = keep
        self._steps: deque[Step] = deque()
        self._last: Turn | None = None
        self._number = 0
        self._chapters = 0
        self._filling_context = False
        self._just_compacted = False

    def plan(self, steps: Sequence[Step], *, after_compaction: bool) -> None:
        """With `after_compaction`, the model first reads chapters until the agent compacts."""
        self._steps = deque(steps)
        self._filling_context = after_compaction

    def answer(self, request: httpx.Request) -> httpx.Response:
        self._number += 1
        self._save("request.json", request.content.decode())
        if not request.url.path.endswith(("/messages", "/responses", "/chat/completions")):
            response = self._server.send(request)
            self._report(f"{request.method} {request.url.path}", response)
            return response
        body = json.loads(request.content)
        if self._filling_context and self._agent.asks_for_summary(body):
            return self._summarise(request)
        if not body.get("tools"):
            response, served = self._generate(request, "Brief.</think>A title")
            self._report("title", response, served)
            return response
        return self._take_turn(request)

    def _summarise(self, request: httpx.Request) -> httpx.Response:
        self._filling_context, self._just_compacted = False, True
        summary = "Sum up.</think><summary>I read some chapters.</summary>"
        response, served = self._generate(request, summary)
        self._report("compaction (not judged)", response, served, self._share(served))
        return response

    def _take_turn(self, request: httpx.Request) -> httpx.Response:
        last, step, reasoning = self._last, self._next_step(), f"Thought {self._number}."
        response, served = self._generate(request, f"{reasoning}</think>{step.reply}")
        share = self._share(served)
        if self._just_compacted:
            label = "first after compaction (not judged)"
        else:
            label = last.step.outcome if last else "attached image"
        self._report(label, response, served, share)
        if served:
            images = request.content.count(b"image/png")
            self._last = Turn(served, self._engine.prompt(), images, reasoning, step)
            if last is None and not images:
                self._fault("the agent sent no image")
            if last and not self._just_compacted:
                self._judge(last, self._last)
        self._just_compacted = False
        return response

    def _judge(self, last: Turn, turn: Turn) -> None:
        self.judged_shares.append(share := reusable_share(last.request, turn.request))
        if share < MIN_SHARE:
            self._fault(f"only {share:.1%} of the previous prompt can be reused")
        if last.reasoning not in turn.prompt:
            self._fault("the prompt lacks the previous turn's reasoning")
        evidence = last.step.evidence
        if evidence and turn.prompt.count(evidence) <= last.prompt.count(evidence):
            self._fault(f"the prompt did not gain {evidence!r}; it ends {turn.prompt[-300:]!r}")
        if last.step.brings_image and turn.images <= last.images:
            self._fault("the tool's result brought no image")
        if IMAGE_BASE64 in turn.prompt:
            self._fault("the prompt spells out an image's bytes")

    def _next_step(self) -> Step:
        if self._filling_context and self._chapters < MAX_CHAPTERS:
            return self._read_new_chapter()
        if self._filling_context or not self._steps:
            self._fault("no compaction came" if self._filling_context else "a request too many")
            return Step("nothing", "I give up.")
        return self._steps.popleft()

    def _read_new_chapter(self) -> Step:
        self._chapters += 1
        ending = f"Here ends chapter {self._chapters}."
        path = self._agent.project / f"chapter-{self._chapters}.txt"
        path.write_text(
            "The kettle is blue, and it stands by the window.\n" * CHAPTER_LINES + ending
        )
        return Step(f"chapter {self._chapters}", self._agent.read_call(path), ending)

    def _generate(self, request: httpx.Request, text: str) -> tuple[httpx.Response, Request | None]:
        """The server's response, and what it gave the engine if it got that far."""
        self._engine.reset()
        self._engine.say(text)
        response = self._server.send(request)
        self._save("response.txt", response.text)
        if not self._engine.requests:
            return response, None
        self._save("prompt.txt", self._engine.prompt())
        return response, self._engine.requests[0]

    def _share(self, served: Request | None) -> float | None:
        return reusable_share(self._last.request, served) if self._last and served else None

    def _report(
        self,
        label: str,
        response: httpx.Response,
        served: Request | None = None,
        share: float | None = None,
    ) -> None:
        tokens = f"{len(served.prompt):,}" if served else ""
        reused = "" if share is None else f"{share:.2%}"
        print(f"{self._number:7} {response.status_code:6} {tokens:>7} {reused:>8}  {label}")
        if response.is_error:
            self._fault(f"{response.status_code} {response.text:.300}")

    def _fault(self, description: str) -> None:
        self.faults.append(f"request {self._number}: {description}")

    def _save(self, name: str, text: str) -> None:
        (self._keep / f"{self._number:02}-{name}").write_text(text)
