"""The real engine and its cache on a tiny Laguna, made by a grammar to say what a test wants."""

from collections import deque
from dataclasses import replace

from leadout.sampling.params import Grammar
from support import engines, tiny
from support.chat_models import END, TAGGED, tokenizer, write_template

CONTEXT = 16384


def write_model(folder, template=TAGGED):
    end = tokenizer().token_id(END)
    tiny.write_model(folder, vocab_size=352, eos_token_id=end, max_position_embeddings=CONTEXT)
    tokenizer().inner.save(str(folder / "tokenizer.json"))
    return write_template(folder, template)


class ForcedEngine:
    def __init__(self, model, **options):
        self._engine = engines.start(model, max_model_len=CONTEXT, **options)
        self._texts = deque()
        # Each request's prompt, and how many of its tokens were cached.
        self.prompts, self.cached = [], []

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def say(self, text):
        self._texts.append(text)

    def submit(self, request, listener):
        def listen(update):
            if finish := getattr(update, "finish", None):
                self.cached.append(finish.cached_tokens)
            listener(update)

        tokens = tokenizer().encode(self._texts.popleft(), add_special_tokens=False)
        grammar = Grammar("lark", "start: " + " ".join(f"<[{token}]>" for token in tokens))
        self.prompts.append(request.prompt)
        request = replace(request, params=replace(request.params, grammar=grammar))
        return self._engine.submit(request, listen)
