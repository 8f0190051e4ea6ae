"""The loop guard's false alarms, and the real loops that it finds.

alarms [FILE...]    healthy texts, and any of your own
smollm              greedy replies of SmolLM2-135M-Instruct
"""

from pathlib import Path

from benchmarks.internals import chat_request, engine_of
from benchmarks.models import SMOLLM, load
from benchmarks.tables import print_table
from leadout.engine.blocking import updates
from leadout.engine.repetition import Detector
from support import loop_texts

LONG_TASKS = (
    "Write a very long story about a lighthouse keeper.",
    "List 100 uses for a paperclip.",
    "Think step by step: is 1001 a prime number? Check every case.",
    "Write a long poem about rain.",
    "Write unit tests for a function that counts vowels. Cover every case.",
    "Name 80 animals, with a sentence on each.",
    "Prove that the square root of 2 is irrational, and then check your proof.",
    "Write a dialogue in which two friends cannot agree on where to eat.",
    "A snail climbs 3 m each day and slips 2 m each night. When does it leave a 30 m well?",
    "Write a song with many verses about a train.",
    "Describe each month of the year in great detail.",
    "Write a Python class for a thread-safe cache, and explain every line.",
    "Solve x^3 - 6x^2 + 11x - 6 = 0, showing all your work.",
    "List 60 tips for sleeping well.",
    "Erzähle eine lange Geschichte über einen Bäcker.",
    "Make a table of 50 countries and their capitals.",
)
_TAIL_TOKENS, _GRAM = 400, 8


def alarms(files):
    sources = loop_texts.installed()
    sources["generated"] = {
        f"{kind} {seed}": text for seed in range(1, 6) for kind, text in loop_texts.generated(seed)
    }
    if files:
        sources["given files"] = loop_texts.read(files)
    rows = []
    for source, texts in sources.items():
        flagged = {name: loop for name, text in texts.items() if (loop := Detector().feed(text))}
        for name, loop in flagged.items():
            print(f"{loop}: {name}")
        rows.append([source, len(texts), f"{sum(map(len, texts.values())):,}", len(flagged)])
    print_table("False alarms", ["Texts", "Count", "Characters", "Flagged"], rows)


def greedy(engine, task, max_tokens):
    return updates(engine, chat_request(engine, task, temperature=0, max_tokens=max_tokens))


def loop_start(ids):
    """Where a reply's last new 8 tokens end, if 400 follow. It shares nothing with the guard."""
    first_seen = {}
    for at in range(_GRAM, len(ids) + 1):
        first_seen.setdefault(tuple(ids[at - _GRAM : at]), at)
    start = max(first_seen.values(), default=0)
    return start if len(ids) - start >= _TAIL_TOKENS else None


def smollm():
    rows = []
    with load(SMOLLM, threads=1, speculative_config={}) as model:
        for task in LONG_TASKS:
            tokens = [
                token for update in greedy(engine_of(model), task, 1200) for token in update.tokens
            ]
            event = next((token.event for token in tokens if token.event), None)
            flag = f"{event.cause} at {event.at_token}" if event else ""
            ending = repr("".join(token.text for token in tokens)[-70:])
            start = loop_start([token.id for token in tokens]) or ""
            rows.append([task[:30], len(tokens), start, flag, ending])
    print_table(SMOLLM, ["Task", "Tokens", "Nothing new after", "Flagged", "Ending"], rows)


def main(parser, words):
    parser.add_argument("what", choices=["alarms", "smollm"])
    parser.add_argument("files", nargs="*", type=Path)
    given = parser.parse_args(words)
    {"alarms": lambda: alarms(given.files), "smollm": smollm}[given.what]()
