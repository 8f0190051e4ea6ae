"""vLLM's `/tokenize` and `/detokenize`."""

from pydantic import StrictInt

from leadout.errors import RequestError
from leadout.server.dialects.base import Body
from leadout.server.dialects.chat import ConversationFields
from leadout.server.dialects.options import Items
from leadout.server.job import Job, RawPrompts


class TokenizeBody(Body, ConversationFields):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def job(self) -> Job:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("give either prompt or messages")
        if self.prompt is None:
            return Job(model=self.model, input=self.conversation())
        return Job(model=self.model, input=RawPrompts([self.prompt], self.add_special_tokens))


class DetokenizeBody(Body):
    tokens: Items[StrictInt]
