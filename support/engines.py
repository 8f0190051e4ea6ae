"""Real engines on tiny models, and drafters whose quality a test chooses."""

import queue
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.interface import Request
from leadout.errors import LeadoutError
from leadout.loader.load import load_engine
from leadout.sampling.params import SamplingParams
from leadout.speculation.drafters.interface import Draft
from leadout.speculation.policy import FixedDepth
from support import tiny


def start(model, speculative=None, **options):
    """Without `speculative`, it decodes plainly."""
    config = SpeculativeConfig.parse({"method": "none"} if speculative is None else speculative)
    options = {"max_model_len": 2048, "threads": 1, "kv_cache_memory_bytes": 2**25} | options
    return load_engine(EngineOptions(model=str(model), speculative=config, **options))


def request(prompt, **params):
    return Request(prompt=prompt, params=SamplingParams(**params))


@dataclass
class Reply:
    updates: list

    @property
    def tokens(self):
        return [token for update in self.updates for token in update.tokens]

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def text(self):
        return "".join(token.text for token in self.tokens)

    @property
    def finish(self):
        return self.updates[-1].finish

    @property
    def visible(self):
        """All that speculation, batching and caching must leave as it is."""
        tokens = [(token.id, token.text, token.logprobs) for token in self.tokens]
        return tokens, replace(self.finish, speculation=None, cached_tokens=0)


def submit(engine, request):
    """Returns a function that waits for the reply."""
    inbox = queue.SimpleQueue()
    engine.submit(request, inbox.put)

    def wait():
        updates = []
        while not updates or not updates[-1].finish:
            updates.append(inbox.get(timeout=120))
            if isinstance(updates[-1], LeadoutError):
                raise updates[-1]
        return Reply(updates)

    return wait


def ask(engine, request):
    return submit(engine, request)()


class Text:
    """A greedy request, as a drafter sees it."""

    sampler = SimpleNamespace(greedy=True)

    def __init__(self, prompt, scope=b"", likely_text=()):
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.scope, self.likely_text = scope, likely_text

    def commit(self, drafted, coming):
        """Add what a round with this draft would of the `coming` tokens, and return that."""
        held = 0
        while held < min(len(drafted), len(coming)) and drafted[held] == coming[held]:
            held += 1
        self.tokens += coming[: held + 1]
        return coming[: held + 1]


class Oracle:
    """Drafts from a text that is known in advance, each token right with a given chance."""

    source, priors, is_chain = "ngram", (0.9,), False

    def __init__(self, text, chance=1.0):
        self.text, self.chance, self.random = text, chance, random.Random(0)

    def propose(self, streams, depth):
        return [self._draft(len(stream.tokens), depth) for stream in streams]

    def _draft(self, position, depth):
        future = (self.text[position:] + [7] * depth)[:depth]
        tokens = [(t + (self.random.random() >= self.chance)) % tiny.VOCAB for t in future]
        return Draft(self.source, tokens, [0] * depth)


def draft_with(engine, drafter, depth=7):
    """The engine must be idle, and started with speculation on."""
    engine._runner = replace(engine._runner, policy=FixedDepth(drafter, depth))


class DraftRecorder:
    """Notes every draft of the engine's own DFlash drafter, by position."""

    def __init__(self, engine):
        self.drafter, self.drafts = engine._runner.policy._drafter, {}
        draft_with(engine, self)

    def propose(self, streams, depth):
        drafts = self.drafter.propose(streams, depth)
        self.drafts.update((tuple(s.tokens), d) for s, d in zip(streams, drafts, strict=True))
        return drafts
