"""Turning a conversation into an engine request, and the syntax of its reply."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from leadout.chat.arrangement import (
    TemplateSupport,
    turn_tags,
    with_context_first,
)
from leadout.chat.conversation import Conversation, Message, Tool
from leadout.chat.parser import ReplySyntax
from leadout.chat.parser_choice import (
    TOOL_CALL_PARSERS,
    choose_reasoning_parser,
    choose_tool_call_parser,
)
from leadout.chat.quoting import Quoting
from leadout.chat.reasoning import (
    THINK_CLOSE,
    THINK_OPEN,
    Thinking,
    leaves_reasoning_open,
    thinking_after,
    with_reasoning_apart,
)
from leadout.chat.template import ChatTemplate
from leadout.chat.thinking_support import nearest_efforts, printed_reasoning
from leadout.chat.token_cache import TokenCache
from leadout.chat.tools.base import Rules
from leadout.chat.tools.json_calls import HermesFormat
from leadout.chat.tools.outlines import outlines
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.interface import EngineInfo, GuardEvent, Reasoning, Request, Tag
from leadout.errors import RequestError
from leadout.sampling.params import Grammar, SamplingParams

# Put into a message to find it again in the rendered text. Unicode reserves these for such use.
_MARK = "\ufdd0\ufdef"
# Models answer worse after a bare closing tag. The answer may be a tool call, hence "respond".
HAND_OVER = "I have thought this through enough. Time to respond with what I have."
# What a family's generation configs say. A GGUF file has no place for it.
_FAMILY_DEFAULTS: Mapping[str, Mapping[str, Any]] = {"laguna": {"enable_thinking": True}}
_PROBE = Tool.of(
    "probe",
    "A tool.",
    {"type": "object", "properties": {"key": {"type": "string", "description": ""}}},
)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    request: Request
    syntax: ReplySyntax
    # The parts of the conversation that change nothing with this model.
    without_effect: Sequence[str] = ()
    # Earlier assistant turns that lack the reasoning which the template would have shown.
    turns_without_reasoning: int = 0
    # A loop across the earlier turns.
    event: GuardEvent | None = None
    # Whether some of what was sent is left out, for want of room in the context.
    is_truncated: bool = False


class ChatFormat:
    """How one model converses, and the one builder of its prompts.

    A parser left at `None` is chosen from the checkpoint.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        generation_config: Mapping[str, Any],
        *,
        model_type: str = "",
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        hand_over: str = HAND_OVER,
    ) -> None:
        self.tool_call_parser = tool_call_parser or choose_tool_call_parser(
            generation_config, template.all_source
        )
        self.reasoning_parser = reasoning_parser or choose_reasoning_parser(
            generation_config, template.all_source
        )
        self._template = template
        self._tokenizer = tokenizer
        self._hand_over = hand_over and f"\n\n{hand_over}"
        self._calls = TOOL_CALL_PARSERS[self.tool_call_parser]
        stored = generation_config.get("default_chat_template_kwargs")
        self._efforts = nearest_efforts(self._render_probe)
        self._template_kwargs = {
            **_FAMILY_DEFAULTS.get(model_type, {}),
            **self._respelled(stored if isinstance(stored, Mapping) else {}),
            **self._respelled(template_kwargs or {}),
        }
        tags = (turn_tags(render, _PROBE.name) for render in self._probes.values())
        self._quoting = Quoting(tokenizer, set[str]().union(*tags))
        self._token_cache = TokenCache()

    @classmethod
    def of(cls, info: EngineInfo, template: str | None = None, **options: Any) -> Self:
        """For a loaded model. `template` is a text to use in place of the checkpoint's."""
        loaded = ChatTemplate.load(info.folder, template)
        config = info.generation_config
        return cls(loaded, info.tokenizer, config, model_type=info.model_type, **options)

    @property
    def template(self) -> ChatTemplate:
        return self._template

    def unused(self, template_kwargs: Mapping[str, Any]) -> list[str]:
        """The template arguments that the template never reads."""
        return [
            key for key in self._respelled(template_kwargs) if key not in self._template.variables
        ]

    def first_with_reasoning(self, conversation: Conversation) -> int | None:
        """The place before which the template prints no reasoning, unless it prints all."""
        arguments = {**self._template_kwargs, **self._respelled(conversation.template_kwargs)}
        tools = [_PROBE.for_template()] if conversation.tools else []
        render = functools.partial(self._render_probe, tools=tools)
        printed, messages = printed_reasoning(render, arguments), conversation.messages
        users = (place for place, message in enumerate(messages) if message.role == "user")
        return {"all": None, "turn": max(users, default=0), "none": len(messages)}[printed]

    def render(self, conversation: Conversation) -> str:
        """The control tokens that the conversation spells are quoted in it, for `encode`."""
        return self._text(conversation, self._quoted_messages(conversation))

    def plain_text(self, conversation: Conversation) -> str:
        """As a raw prompt, so without a first token that the tokenizer adds to one."""
        opening = self._tokenizer.decode(self._tokenizer.special_tokens()[0])
        return self._quoting.unquote(self.render(conversation)).removeprefix(opening)

    def encode(self, text: str, most: int | None = None, salt: bytes | None = None) -> list[int]:
        """`text` is what `render` gave. `most` is as in `Tokenizer.encode`.

        Texts with the same `salt` reuse each other's work. Without one, nothing is used or kept.
        """
        reuse = None if salt is None else self._token_cache.within(salt)
        return self._quoting.encode(text, most, reuse)

    def prompt(
        self,
        conversation: Conversation,
        params: SamplingParams,
        most: int | None = None,
        salt: bytes | None = None,
    ) -> Prompt:
        """`most` and `salt` are as in `encode`."""
        messages = self._quoted_messages(conversation)
        text = self._text(conversation, messages)
        tools = conversation.callable_tools
        syntax = ReplySyntax(
            thinking=self._thinking(conversation, text),
            follows_reasoning=self.reasoning_parser != "none" and thinking_after(text) == "closed",
            calls=self._calls if tools else None,
            tools=tools,
            parallel_calls=conversation.tool_choice.parallel,
            tag_tokens=self._tag_tokens,
        )
        shows_reasoning = syntax.thinking == "open"
        rules = Rules(self._tokenizer)
        grammar = self._grammar(conversation, syntax, params.grammar, rules)
        if (
            grammar
            and syntax.thinking == "optional"
            and "enable_thinking" in self._template.variables
        ):
            # This model would open its reasoning itself, which the grammar would forbid.
            text += THINK_OPEN
            syntax = replace(syntax, thinking="open")
        tokens, first = self.encode(text, most, salt), self.first_with_reasoning(conversation)
        drops_reasoning = first is not None and first < len(conversation.messages) - 1
        request = Request(
            prompt=tokens,
            params=replace(
                params,
                grammar=grammar,
                skip_special_tokens=params.skip_special_tokens and not self._has_special(syntax),
            ),
            grammar_starts_after=self._think_end()
            if grammar and syntax.thinking == "open"
            else None,
            branch_points=self._branch_points(
                conversation, messages, text, len(tokens), salt, drops_reasoning
            ),
            likely_text=self.likely_text(tools),
            reasoning=self.reasoning(syntax.thinking, constrained=grammar is not None),
        )
        turns = (
            with_reasoning_apart(m) for m in conversation.messages[first:] if m.role == "assistant"
        )
        bare = sum(turn.reasoning is None for turn in turns)
        return Prompt(
            request=request,
            syntax=syntax,
            without_effect=[
                *self._without_effect(conversation),
                *(f"tools.{keyword}" for keyword in rules.skipped),
            ],
            turns_without_reasoning=bare if shows_reasoning else 0,
        )

    def likely_text(self, tools: Sequence[Tool]) -> list[list[int]]:
        """The fixed text of calls to `tools`."""
        pieces = outlines(self._calls, tools) if self._calls else ()
        return [self._tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]

    def reasoning(self, thinking: Thinking, *, constrained: bool = False) -> Reasoning | None:
        """What the guard needs to follow a reply's reasoning, and to end it."""
        if thinking == "closed" or self.reasoning_parser == "none":
            return None
        before, _, after = self._closing.partition(THINK_CLOSE)
        # A grammar takes over right after the tag, and would not admit the template's space.
        pieces = (before, THINK_CLOSE, "" if constrained else after)
        tokenizer = self._tokenizer
        return Reasoning(
            is_open=thinking == "open",
            start=Tag(THINK_OPEN, tokenizer.token_id(THINK_OPEN)),
            end=Tag(THINK_CLOSE, tokenizer.token_id(THINK_CLOSE)),
            hand_over=tokenizer.encode(self._hand_over, add_special_tokens=False),
            closing=tokenizer.encode("".join(pieces), add_special_tokens=False),
        )

    @functools.cached_property
    def _tag_tokens(self) -> Mapping[int, str]:
        tags = THINK_OPEN, THINK_CLOSE, *(self._calls.tags if self._calls else ())
        return {token: tag for tag in tags if (token := self._tokenizer.token_id(tag)) is not None}

    @functools.cached_property
    def _closing(self) -> str:
        """What the template writes between a turn's reasoning and its content."""
        turn = [Message("user", "?"), Message("assistant", _MARK, reasoning=_MARK)]
        conversation = Conversation(messages=turn, template_kwargs={"enable_thinking": True})
        try:
            pieces = self._render(conversation, turn, reply=False).split(_MARK)
        except RequestError:
            return THINK_CLOSE
        # Some templates never print reasoning. The model then chooses its own space.
        return pieces[1] if len(pieces) == 3 and pieces[1].strip() == THINK_CLOSE else THINK_CLOSE

    def _respelled(self, template_kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Clients switch reasoning with `thinking` too, and know nothing of a model's efforts."""
        if effort := self._efforts.get(str(template_kwargs.get("reasoning_effort"))):
            template_kwargs = {**template_kwargs, "reasoning_effort": effort}
        if "thinking" not in template_kwargs or "thinking" in self._template.variables:
            return template_kwargs
        others = {key: value for key, value in template_kwargs.items() if key != "thinking"}
        return {"enable_thinking": template_kwargs["thinking"], **others}

    def _render_probe(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        turns = [message.for_template() for message in messages]
        return self._template.render(turns, tools=tools, template_kwargs=arguments)

    @property
    def _probes(self) -> Mapping[bool, Callable[[list[Message]], str]]:
        """By whether there are tools, for which a checkpoint may have another template."""

        def render(messages: list[Message], tools: Sequence[Mapping[str, Any]] = ()) -> str:
            return self._render_probe(messages, self._template_kwargs, tools)

        def render_with_tool(messages: list[Message]) -> str:
            with suppress(RequestError):
                return render(messages, [_PROBE.for_template()])
            return render(messages)

        return {False: render, True: render_with_tool}

    @functools.cached_property
    def _support(self) -> Mapping[bool, TemplateSupport]:
        return {key: TemplateSupport.probe(each, _PROBE.name) for key, each in self._probes.items()}

    def _quoted_messages(self, conversation: Conversation) -> list[Message]:
        messages = conversation.arranged()
        if self.reasoning_parser != "none":
            messages = list(map(with_reasoning_apart, messages))
        quoted: list[Message] = self._quoting.quote(with_context_first(messages))
        return quoted

    def _text(self, conversation: Conversation, messages: list[Message]) -> str:
        """`messages` are quoted already."""
        if conversation.ending != "continue":
            return self._render(conversation, messages, reply=conversation.ending == "reply")
        if self._continues_reasoning(conversation):
            return self._render_open_reasoning(conversation, messages)
        marked = [*messages[:-1], replace(messages[-1], content=messages[-1].content + _MARK)]
        text, found, _ = self._render(conversation, marked, reply=False).rpartition(_MARK)
        if not found:
            raise RequestError("the chat template leaves out the message that is to be continued")
        return text

    def _continues_reasoning(self, conversation: Conversation) -> bool:
        return (
            conversation.ending == "continue"
            and self.reasoning_parser != "none"
            and leaves_reasoning_open(conversation.messages[-1])
        )

    def _render_open_reasoning(self, conversation: Conversation, messages: list[Message]) -> str:
        """Templates close every reasoning that they print, so the last is written here."""
        thinks = {**conversation.template_kwargs, "enable_thinking": True}
        earlier = messages[:-1] or [Message("user")]
        text = self._render(replace(conversation, template_kwargs=thinks), earlier, reply=True)
        if thinking_after(text) != "open":
            text += THINK_OPEN
        space = text.rpartition(THINK_OPEN)[2]
        return text + (messages[-1].reasoning or "").removeprefix(space)

    def _render(self, conversation: Conversation, messages: list[Message], *, reply: bool) -> str:
        """`messages` are quoted already."""
        # Where a grammar or the parser limits the calls, every tool is shown, which keeps the
        # prompt a prefix of the next turn's.
        limited = conversation.tool_choice.mode == "auto"
        tools = conversation.callable_tools if limited else conversation.tools
        quote, write = self._quoting.quote, (self._calls or HermesFormat()).write
        listed = [tool for tool in tools if not tool.deferred]
        kwargs = {**self._template_kwargs, **quote(self._respelled(conversation.template_kwargs))}

        def render(turns: Sequence[Message], shown: Sequence[Tool]) -> str:
            return self._template.render(
                [turn.for_template() for turn in turns],
                tools=quote([tool.for_template() for tool in shown]),
                add_generation_prompt=reply,
                template_kwargs=kwargs,
            )

        support = self._support[bool(listed)]
        fitted = support.fitted(messages, write)
        try:
            return render(fitted, listed)
        except RequestError as error:
            # A client replays its history for ever, so a refusal would end the conversation.
            completed = [tool.completed() for tool in listed]
            for turns in (fitted, support.plainest(messages, write)):
                with suppress(RequestError):
                    return render(turns, completed)
            raise RequestError(self._quoting.unquote(str(error))) from None

    def _thinking(self, conversation: Conversation, text: str) -> Thinking:
        if self.reasoning_parser == "none":
            return "closed"
        if self._continues_reasoning(conversation):
            return "open"
        thinking = thinking_after(text)
        return "closed" if thinking == "optional" and conversation.ending != "reply" else thinking

    def _grammar(
        self, conversation: Conversation, syntax: ReplySyntax, answer: Grammar | None, rules: Rules
    ) -> Grammar | None:
        """The grammar of the reply, given the one that the request sets for an answer."""
        required = conversation.tool_choice.mode == "required"
        if syntax.calls is None:
            if required:
                raise RequestError(
                    "tool_choice demands a call, but this model's tool-call format is not known; "
                    "start the server with --tool-call-parser"
                )
            return answer
        if not required and answer is None:
            return None
        tools = list(map(rules.enforceable, syntax.tools))
        start = syntax.calls.constrain(rules, tools, parallel=syntax.parallel_calls)
        if answer and not required:
            if answer.kind != "json_schema":
                raise RequestError(
                    "only a JSON output format can be combined with tools; "
                    'set tool_choice to "none"'
                )
            rules.admit(schema := json.loads(answer.source))
            start += " | " + rules.json(schema, lenient=False)
        return Grammar("lark", rules.grammar(start))

    def _think_end(self) -> int:
        if (token := self._tokenizer.token_id(THINK_CLOSE)) is None:
            raise RequestError(
                f"output cannot be constrained after reasoning, because {THINK_CLOSE} is not "
                "one token of this model; switch thinking off for this request"
            )
        return token

    def _has_special(self, syntax: ReplySyntax) -> bool:
        tags = [*syntax.calls.tags] if syntax.calls else []
        if syntax.thinking != "closed":
            tags += [THINK_OPEN, THINK_CLOSE]
        return any(self._tokenizer.token_id(tag) in self._tokenizer.special_ids for tag in tags)

    def _branch_points(
        self,
        conversation: Conversation,
        quoted: list[Message],
        text: str,
        length: int,
        salt: bytes | None,
        drops_reasoning: bool,
    ) -> list[int]:
        """Where later prompts most often part from this one.

        Those are the end of the system prompt (another task under it), the last user message (an
        edit) and the end of the history (the next turn). The ends of the other messages were the
        last of these for earlier turns. If the user's next message will drop the reasoning since
        the last, the end of that one takes the place of its start.
        """
        messages = list(quoted)
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        first = int(messages[0].role == "system")
        for index in ({first} if drops_reasoning else {first, users[-1]}) if users else ():
            messages[index] = replace(messages[index], content=_MARK + messages[index].content)
        if drops_reasoning and users:
            last = messages[users[-1]]
            messages[users[-1]] = replace(last, content=last.content + _MARK)
        points = set()
        place = 0
        for piece in self._render(conversation, messages, reply=False).split(_MARK, 2):
            place += len(piece)
            # Only the shorter side is encoded. The token at the cut may merge with what follows.
            head = place < len(text) // 2
            side = text[:place] if head else text[place:]
            count = len(self.encode(side, salt=salt))
            points.add((count if head else length - count) - 1)
        return sorted(point for point in points if 0 < point < length - 1)

    def _without_effect(self, conversation: Conversation) -> list[str]:
        names = self.unused(conversation.template_kwargs)
        if conversation.tool_choice.mode == "auto" and conversation.tools:
            if self._calls is None or "tools" not in self._template.variables:
                names.append("tools")
            elif any(tool.definition.get("strict") for tool in conversation.tools):
                names.append("tools.strict")
        return names
