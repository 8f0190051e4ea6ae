"""The chat route's fields for reasoning, as OpenAI, vLLM, gateways and Ollama spell them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field

from leadout.server.protocols.base import Fields
from leadout.server.protocols.encrypted import decrypted
from leadout.server.protocols.history import ContentPart, History
from leadout.server.protocols.options import Budget

T = TypeVar("T")

_TYPES = {"enabled": True, "adaptive": True, "disabled": False, "on": True, "off": False}


def _as_object(value: object) -> object:
    if isinstance(value, bool):
        return {"enabled": value}
    if isinstance(value, str):
        return {"type" if value in _TYPES else "effort": value}
    return value


class Wish(Fields):
    """Any of `reasoning`, `thinking` and `think`, each of which may also be a switch or effort."""

    enabled: bool | None = None
    type: str | None = None
    effort: str | None = None
    budget: Budget | None = Field(
        None, validation_alias=AliasChoices("budget_tokens", "max_tokens")
    )

    def misplaced(self) -> Iterator[str]:
        if self.type not in _TYPES:
            yield "type"

    @property
    def switch(self) -> bool | None:
        return _TYPES.get(self.type or "") if self.enabled is None else self.enabled


AnyWish = Annotated[Wish, BeforeValidator(_as_object)]


class ThinkingFields(Fields):
    """Where they disagree, the one that is declared first wins."""

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning: AnyWish | None = None
    thinking: AnyWish | None = None
    think: AnyWish | None = None

    @property
    def switch(self) -> bool | None:
        return next(iter(self._switches.values()), None)

    @property
    def effort(self) -> str | None:
        return next(iter(self._efforts.values()), None)

    @property
    def budgets(self) -> dict[str, int | None]:
        names = {"reasoning": "reasoning.max_tokens", "thinking": "thinking.budget_tokens"}
        return {names.get(name, name): wish.budget for name, wish in self._wishes.items()}

    def overruled(self) -> Iterator[str]:
        yield from (name for name, value in self._switches.items() if value != self.switch)
        yield from (name for name, value in self._efforts.items() if value != self.effort)

    @property
    def _wishes(self) -> dict[str, Wish]:
        return _given(reasoning=self.reasoning, thinking=self.thinking, think=self.think)

    @property
    def _switches(self) -> dict[str, bool]:
        wished = {name: wish.switch for name, wish in self._wishes.items()}
        return _given(enable_thinking=self.enable_thinking, **wished)

    @property
    def _efforts(self) -> dict[str, str]:
        wished = {name: wish.effort for name, wish in self._wishes.items()}
        return _given(reasoning_effort=self.reasoning_effort, **wished)


def _given(**values: T | None) -> dict[str, T]:
    return {name: value for name, value in values.items() if value is not None}


def gateway_reasoning(fields: Mapping[str, Sequence[ContentPart]], history: History) -> str | None:
    """From LiteLLM's `thinking_blocks` or OpenRouter's `reasoning_details`, by their names.

    Both may hold the same text, and a summary counts only where there is nothing better.
    """
    found: dict[tuple[int, str], list[str]] = {}
    for name, parts in fields.items():
        for part in parts:
            if ranked := _ranked_text(part):
                found.setdefault((ranked[0], name), []).append(ranked[1])
            elif part.get("type") not in ("thinking", "reasoning.text", "reasoning.summary"):
                history.left_out.add(f"{name}.type={part.get('type')!s:.40}")
    return "".join(found[min(found)]) if found else None


def _ranked_text(part: Mapping[str, Any]) -> tuple[int, str] | None:
    for rank, text in enumerate(
        (part.get("thinking") or part.get("text"), decrypted(part.get("data")), part.get("summary"))
    ):
        if text and isinstance(text, str):
            return rank, text
    return None
