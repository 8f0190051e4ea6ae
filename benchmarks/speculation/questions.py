"""Questions to train a draft model on, written by a chat model itself.

A chat model that is given the start of the user's turn finishes it (Magpie, arXiv 2406.08464). That
covers far more subjects and wordings than templates do.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.internals import engine_of
from benchmarks.models import load
from leadout.chat.template import ChatTemplate

# Left to itself, a model mostly asks for advice. Each line is drawn equally often.
OPENINGS = """
    What|Why|How does|How do I|Who|Is it true that|What's the difference between
    Explain|Describe|Compare|Tell me about|Give me|List
    I'm|I have|I need|My|We|Can you
    Write a story about|Write an essay on|Write an email|Write a blog post|Write a|Imagine
    Write a Python function that|Write a Python class|Write a Python script that|In Python, how
    Write a {} program that|Write a {} function to|Implement a {} class|Using {}, create|In {}, how
"""
LANGUAGES = [
    "Python",
    "JavaScript",
    "TypeScript",
    "Java",
    "C",
    "C++",
    "C#",
    "Go",
    "Rust",
    "Bash",
    "SQL",
]
_MOST_TOKENS, _AT_ONCE = 56, 32
_HOLE = "<question>"


def _opening(chance):
    line = chance.choice(OPENINGS.strip().splitlines())
    return chance.choice(line.strip().split("|")).format(chance.choice(LANGUAGES))


def _question(model, before, seed):
    """Cut after its last whole sentence, if the model has more to say."""
    opening = _opening(random.Random(seed))
    written = model.generate(
        before + opening, temperature=1, top_p=0.95, max_tokens=_MOST_TOKENS, seed=seed, stop="\n"
    )
    text = opening + written.text
    return text[: max(map(text.rfind, ".?")) + 1] if written.finish_reason == "length" else text


def questions(name, count):
    """Up to `count` of them, all different."""
    with (
        load(name, quantization="8bit", dense_precision="8bit") as model,
        ThreadPoolExecutor(_AT_ONCE) as pool,
    ):
        template = ChatTemplate.load(engine_of(model).info.folder)
        before = template.render([{"role": "user", "content": _HOLE}]).partition(_HOLE)[0]
        written = pool.map(partial(_question, model, before), range(count))
        return list(dict.fromkeys(filter(None, map(str.strip, written))))
