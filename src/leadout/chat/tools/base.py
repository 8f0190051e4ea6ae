"""What the rest of the program needs from a tool-call format."""

import json
from collections.abc import Callable, Mapping, Sequence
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
_JSON_SPACE = r"[ \n\t]{1,40}"
# Arguments repeat the definitions that they refer to, so a grammar can outgrow its request.
_MAX_CHARACTERS = 4 * 2**20
_MAX_PROPERTIES = 32_768
_TOO_LARGE = "the tools' schemas are too large to enforce; offer fewer tools"


class Rules:
    """The rules of a Lark grammar under construction. Each method returns an expression."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._characters = self._properties = 0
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

    def rule(self, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise RequestError(_TOO_LARGE)
        return self._names.setdefault((options, body), f"rule_{len(self._names)}")

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def tag(self, tag: str) -> str:
        """llguidance matches an added token by its id alone, never by its spelling."""
        token = self._tokenizer.token_id(tag)
        return self.text(tag) if token is None else f"<[{token}]>"

    def text_before(self, tag: str, pattern: str = ".*") -> str:
        """Text that matches `pattern`, up to and including the first `tag`."""
        lazy = self._tokenizer.token_id(tag) is None
        return self.rule(f"/(?s:{pattern})/ {self.tag(tag)}", "[lazy]" if lazy else "")

    def json(self, schema: Mapping[str, Any], *, lenient: bool = True) -> str:
        """`lenient` skips keywords that llguidance cannot enforce, so that any tool is usable."""
        options = {**(LENIENT if lenient else {}), "whitespace_pattern": _JSON_SPACE}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])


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
