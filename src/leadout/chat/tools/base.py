"""What the rest of the program needs from a tool-call format."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from leadout.chat.conversation import Tool, ToolCall
from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Scanner
from leadout.chat.tools.loosening import LENIENT, Loosener
from leadout.chat.tools.schema import Parameters
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import RequestError
from leadout.sampling.schema_limits import check_schema

Emit = Callable[[Part], None]

# Unbounded white space would let a model spend its whole budget between two tokens of JSON.
JSON_SPACE = r"[ \n\t]{1,40}"
# Where its rules for JSON and ours are both open, llguidance keeps those of the longer match. So
# both take the same space around these marks.
JSON_COMMA, JSON_COLON = (f"({JSON_SPACE})?{mark}({JSON_SPACE})?" for mark in ",:")
# Arguments repeat the definitions that they refer to, so a grammar can outgrow its request.
_MAX_CHARACTERS = 4 * 2**20
_MAX_PROPERTIES = 32_768
_TOO_LARGE = "the tools' schemas are too large to enforce; offer fewer tools"


class Rules:
    """The rules of a Lark grammar under construction. Each method returns an expression."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = self._characters = self._properties = 0
        self._loosener = Loosener()
        # The schemas' keywords that the grammar does not enforce.
        self.skipped = self._loosener.skipped

    def admit(self, schema: Mapping[str, Any]) -> None:
        """Each schema passes here before a rule is made of it."""
        self._properties += check_schema(schema)
        if self._properties > _MAX_PROPERTIES:
            raise RequestError(_TOO_LARGE)

    def enforceable(self, tool: Tool) -> Tool:
        """The tool without the keywords that would make the grammar of all tools fail."""
        self.admit(tool.parameters)
        return Tool.of(tool.name, parameters=self._loosener.loosened(tool.parameters))

    def satisfiable(self, schema: Mapping[str, Any]) -> bool:
        """Of a part of an enforceable schema, which is to be a rule of its own."""
        return self._loosener.satisfiable(schema)

    def name(self) -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"rule_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise RequestError(_TOO_LARGE)
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        if (options, body) not in self._names:
            self._names[options, body] = name = self.name()
            self.define(name + options, body)
        return self._names[options, body]

    def excluding(self, pattern: str, texts: Collection[str]) -> str:
        """What the expression `pattern` matches, but for `texts`."""
        if not texts:
            return pattern
        self.define(name := self.name().upper(), f"{pattern} & ~({self.any_of(texts)})")
        return name

    def any_of(self, texts: Iterable[str]) -> str:
        return " | ".join(map(self.text, texts))

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def tag(self, tag: str) -> str:
        """llguidance matches an added token by its id alone, never by its spelling."""
        token = self._tokenizer.token_id(tag)
        return self.text(tag) if token is None else f"<[{token}]>"

    def text_before(self, tag: str, pattern: str) -> str:
        """Text that matches the expression `pattern`, up to and including the first `tag`."""
        lazy = self._tokenizer.token_id(tag) is None
        return self.rule(f"({pattern}) {self.tag(tag)}", "[lazy]" if lazy else "")

    def json(self, schema: Mapping[str, Any], *, lenient: bool = True) -> str:
        """`lenient` skips keywords that llguidance cannot enforce, so that any tool is usable."""
        separators = {"item_separator": JSON_COMMA, "key_separator": JSON_COLON}
        options = {**(LENIENT | separators if lenient else {}), "whitespace_pattern": JSON_SPACE}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


class CallFormat(Protocol):
    @property
    def openers(self) -> Sequence[str]:
        """The tags that begin a call, or a list of calls."""

    @property
    def tags(self) -> Sequence[str]:
        """Every tag that `read` must see, even if the tokenizer holds it as a special token."""

    def read(self, scanner: Scanner, tools: Mapping[str, Parameters], emit: Emit) -> Reading[bool]:
        """Read from an opener, which is at hand, and say whether the call was whole.

        Nothing is emitted until a call's name is certain, so other text can still become content.
        """

    def write(self, calls: Sequence[ToolCall]) -> str:
        """The calls as the model writes them, for templates that leave earlier calls out."""

    def constrain(self, rules: Rules, tools: Sequence[Tool], *, parallel: bool) -> str:
        """An expression for valid calls to `tools`: exactly one, or at least one if `parallel`."""
