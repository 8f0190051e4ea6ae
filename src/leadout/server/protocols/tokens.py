"""`/tokenize`, `/detokenize` and `/apply-template`, in the spellings of vLLM and of llama.cpp."""

from pydantic import StrictInt

from leadout.errors import RequestError
from leadout.server.protocols.base import Body, PromptBody
from leadout.server.protocols.chat import ConversationFields
from leadout.server.protocols.options import Items
from leadout.server.requests import ParsedRequest, RawPrompts


class TemplateBody(PromptBody, ConversationFields):
    def parse(self) -> ParsedRequest:
        if not self.messages:
            raise RequestError("messages must hold at least one message")
        conversation = self.conversation(self.history())
        return ParsedRequest(model=self.model, input=conversation, reasoning_effort=self.effort)


class TokenizeBody(TemplateBody):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    # llama.cpp's, which adds no special tokens unless asked.
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False

    def parse(self) -> ParsedRequest:
        if (self.prompt is not None) + (self.content is not None) + bool(self.messages) != 1:
            raise RequestError("give either prompt or messages or content")
        if self.prompt is not None:
            return ParsedRequest(
                model=self.model, input=RawPrompts([self.prompt], self.add_special_tokens)
            )
        if self.content is not None:
            return ParsedRequest(
                model=self.model, input=RawPrompts([self.content], self.add_special)
            )
        return super().parse()


class DetokenizeBody(Body):
    tokens: Items[StrictInt]
