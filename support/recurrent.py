"""Driving a model with delta nets through rounds as an engine would."""

import random
from unittest import mock

import torch

from leadout.backends.batch import Segment
from leadout.backends.paging import FULL, PAGE_TOKENS, STATE
from support import engines, tiny


def random_rounds(rig, texts, seed, starts=None):
    """Chunks and drafts, whose last tokens are often wrong. Yields the logits of rows that hold."""
    generator, reached = random.Random(seed), dict(starts or dict.fromkeys(texts, 0))
    while live := [slot for slot in texts if reached[slot] < len(texts[slot])]:
        segments, counts = [], []
        for slot in generator.sample(live, generator.randint(1, len(live))):
            right = texts[slot][reached[slot] :][: generator.choice([1, 1, 2, 3, 9, 16, 17, 45])]
            wrong = [tiny.MASK] * generator.randint(0, max(16 - len(right), 0))
            segments.append(Segment(slot, reached[slot], right + wrong, len(right + wrong)))
            counts.append(len(right))
            reached[slot] += len(right)
        logits = rig.round(*segments).split([segment.outputs for segment in segments])
        for segment, count, own in zip(segments, counts, logits, strict=True):
            yield segment.slot, segment.first_position, own[:count]


def worst_difference_between_rounds(rig, seed=0, length=100):
    """From a single prefill, of two texts in random rounds and of one resumed from a snapshot."""
    texts = {slot: tiny.random_tokens(length, seed + slot) for slot in (0, 1)}
    whole = {slot: rig.logits(text, slot=slot) for slot, text in texts.items()}
    states, full = rig.caches[STATE], rig.caches[FULL]
    states.assign(1, 2, [2])
    found = list(random_rounds(rig, texts, seed))
    states.assign(2, 0, [2 * PAGE_TOKENS, 0, 2])
    full.assign(2, 0, full.page_table[1, :2].tolist())
    found += random_rounds(rig, {2: texts[1]}, seed, {2: 2 * PAGE_TOKENS})
    differences = [own - whole[min(slot, 1)][at : at + len(own)] for slot, at, own in found]
    return float(torch.cat(differences).abs().max())


def recorded_draft_logits(engine, request):
    """The reply, and for each of its MTP drafts the tokens before it and its logits."""
    drafter, backend, drafts = engine._runner.drafter, engine._runner.backend, []
    propose, logits = drafter.propose, drafter._model.logits

    def proposing(streams, depth):
        drafts.append((list(streams[0].tokens), []))
        return propose(streams, depth)

    def reading(*rows, **options):
        drafts[-1][1].append(torch.tensor(backend.fetch(found := logits(*rows, **options))()))
        return found

    with (
        mock.patch.object(drafter, "propose", proposing),
        mock.patch.object(drafter._model, "logits", reading),
    ):
        reply = engines.ask(engine, request)
    return reply, [(tokens, torch.cat(steps)) for tokens, steps in drafts]
