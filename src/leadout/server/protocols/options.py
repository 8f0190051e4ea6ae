"""Request fields that several protocols share: sampling and output formats."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt
from pydantic_core import from_json

from leadout.engine.interface import GuardMode
from leadout.errors import RequestError
from leadout.sampling.depth_limits import check_lark_depth
from leadout.sampling.params import Grammar, SamplingParams
from leadout.server.limits import MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_TOOLS
from leadout.server.protocols.base import Fields
from leadout.server.requests import GuardWishes

T = TypeVar("T")

_BUDGET_FIELDS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def _bounded(value: T) -> T:
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("holds a number that is too large") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise ValueError(f"exceeds the limit of {MAX_SCHEMA_BYTES // 2**10} KiB")
    return value


def _decoded(value: object) -> object:
    return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


def _listed(value: object) -> object:
    """Some clients send an empty string for no stop string."""
    return [value] if isinstance(value, str) and value else value or []


def _switch_as_mode(value: object) -> object:
    return ("on" if value else "off") if isinstance(value, bool) else value


# Stops at the first bad item: describing each of a million would take the machine's memory.
Items = Annotated[tuple[T, ...], Field(fail_fast=True)]
Messages = Annotated[tuple[T, ...], Field(fail_fast=True, max_length=MAX_MESSAGES)]
Tools = Annotated[tuple[T, ...], Field(fail_fast=True, max_length=MAX_TOOLS)]
Schema = Annotated[dict[str, Any], AfterValidator(_bounded)]
Pattern = Annotated[str, AfterValidator(_bounded)]
JsonSchema = Annotated[Schema, BeforeValidator(_decoded)]
Options = Annotated[Items[str], Field(min_length=1), AfterValidator(_bounded)]
Stops = Annotated[Items[str], BeforeValidator(_listed)]
Budget = Annotated[StrictInt, Field(ge=-1)]


class OutputFormat(Fields):
    """An output format in the flat shape of the Responses and Messages APIs."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    json_schema: Schema | None = Field(None, alias="schema")
    # A schema is always enforced, so these change nothing and need no report.
    name: str | None = None
    strict: bool = False

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return _json_grammar({"type": "object"})
        if self.json_schema is None:
            raise RequestError("an output format of type json_schema needs a schema")
        return _json_grammar(self.json_schema)


class StructuredOutputs(Fields):
    json_schema: JsonSchema | None = Field(None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    choice: Options | None = None
    grammar: Pattern | None = None

    def grammars(self) -> list[Grammar]:
        grammars = []
        if self.json_schema is not None:
            grammars.append(_json_grammar(self.json_schema))
        if self.json_object:
            grammars.append(_json_grammar({"type": "object"}))
        if self.regex is not None:
            grammars.append(Grammar("regex", self.regex))
        if self.choice is not None:
            # As one terminal they cost the parser nothing, however many they are.
            options = (json.dumps(option, ensure_ascii=False) for option in self.choice)
            grammars.append(Grammar("lark", "start: CHOICE\nCHOICE: " + " | ".join(options)))
        if self.grammar is not None:
            grammars.append(_written_grammar(self.grammar))
        return grammars


class SamplingFields(Fields):
    """The sampling options, under vLLM's and llama.cpp's names. Every protocol takes them all."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    stop: Stops = ()
    stop_token_ids: Items[StrictInt] = ()
    # llama.cpp's switch for the prefix cache.
    cache_prompt: bool = True
    speculation: bool = True

    loop_guard: Annotated[GuardMode, BeforeValidator(_switch_as_mode)] | None = None
    loop_nudge: bool | None = None
    thinking_token_budget: Budget | None = None
    # llama.cpp's two names for the same.
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | None = None
    guided_regex: Pattern | None = None
    guided_choice: Options | None = None
    guided_grammar: Pattern | None = None
    # llama.cpp's two. Its clients send an empty grammar for none.
    grammar: Pattern = ""
    json_schema: JsonSchema | None = None

    def guard(self, other_budgets: Mapping[str, int | None] | None = None) -> GuardWishes:
        """`other_budgets` are a protocol's own, by their fields."""
        named = {name: getattr(self, name) for name in _BUDGET_FIELDS} | dict(other_budgets or {})
        budgets = {name: value for name, value in named.items() if value is not None}
        if len(set(budgets.values())) > 1:
            raise RequestError(f"{' and '.join(budgets)} set different thinking budgets; keep one")
        name, budget = next(iter(budgets.items()), ("", None))
        return GuardWishes(
            mode=self.loop_guard, nudge=self.loop_nudge, budget=budget, budget_field=name
        )

    def sampling(self, output: OutputFormat | None, **others: object) -> dict[str, Any]:
        """The arguments of `SamplingParams` that are set here or in `others`."""
        guided = StructuredOutputs.model_construct(
            json_schema=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        native = StructuredOutputs.model_construct(
            json_schema=self.json_schema, grammar=self.grammar or None
        )
        grammars = guided.grammars() + native.grammars()
        if self.structured_outputs:
            grammars += self.structured_outputs.grammars()
        if output and (grammar := output.grammar()):
            grammars.append(grammar)
        if len(set(grammars)) > 1:
            raise RequestError("the request sets more than one output format; keep one")
        options = {
            **{name: getattr(self, name) for name in _PASSED_ON},
            "grammar": grammars[0] if grammars else None,
            **others,
        }
        chosen = {name: value for name, value in options.items() if value is not None}
        # llama.cpp's clients send -1 for no limit.
        return {k: v for k, v in chosen.items() if (k, v) != ("max_tokens", -1)}


_PASSED_ON = SamplingFields.model_fields.keys() & {field.name for field in fields(SamplingParams)}


def _json_grammar(schema: Mapping[str, Any]) -> Grammar:
    return Grammar("json_schema", json.dumps(schema))


def _written_grammar(source: str) -> Grammar:
    if _GBNF_RULE.search(source):
        return Grammar("gbnf", source)
    check_lark_depth(source)
    return Grammar("lark", source)
