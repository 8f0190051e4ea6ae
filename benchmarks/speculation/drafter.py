"""A trained drafter on a real model: its prompts, and what it gains on others.

python -m benchmarks drafter prompts > prompts.jsonl
leadout train-drafter MODEL drafter --prompts prompts.jsonl --minutes 85 \\
    --quantization 8bit --dense-precision 8bit
python -m benchmarks drafter measure MODEL drafter [its GGUF exports]

No measured prompt is in the training set, or made from one of its templates.
"""

import itertools
import json
import random
from functools import partial
from pydoc_data.topics import topics

from benchmarks.internals import engine_of
from benchmarks.models import load
from benchmarks.speculation.race import race, started, summary
from benchmarks.tables import print_table
from benchmarks.workloads import WORKLOADS
from support.harness import prose

SUBJECTS = """
    volcanoes, the Roman Empire, sleep, inflation, chess, vaccines, solar power, jazz, coral reefs,
    the printing press, public speaking, black holes, gardening, electric cars, democracy, bees,
    remote work, photography, the human heart, marathon training, ancient Egypt, recycling, poetry,
    online privacy, coffee, earthquakes, learning a language, saving money, the Moon, friendship,
    machine learning, rainforests, job interviews, baking bread, world trade, meditation, wolves,
    city planning, the immune system, film making, databases, climate change, travel, painting,
    the industrial revolution, nutrition, robots, libraries, football, genetics, starting a shop,
    computer networks, deserts, time management, philosophy, trains, the weather, music theory,
    teaching children, space travel, cats, architecture, statistics, operating systems
"""
QUESTIONS = (
    "Explain {} to a beginner.",
    "What are the most important things to know about {}?",
    "Write a short essay on {}.",
    "List five common misconceptions about {}.",
    "Tell a story that involves {} and {}.",
    "Compare {} with {}.",
    "Write an email that invites a colleague to a talk on {}.",
    "How does {} affect {}?",
    "Give me practical advice about {}.",
    "Write three quiz questions on {}, with answers.",
    "Describe {} as a JSON object.",
    "Why should anyone care about {}?",
)
ACTIONS = "sorts, reverses, validates, merges, parses, searches, counts the items of, prints"
THINGS = "a list of numbers, a string, a dictionary, a text file, a matrix, a list of dates, a tree"
REQUESTS = (
    "Write a Python function that {} {}.",
    "Write a Python class with a method that {} {}, and show how to use it.",
    "Write unit tests for a function that {} {}.",
    "Write a JavaScript function that {} {}.",
)
LANGUAGES = "Python, Java, C, C++, Go, Rust, TypeScript, Bash, SQL"
PROGRAMS = """
    a stack, a linked list, a priority queue, a cache that forgets old entries, a bank account,
    binary search, counting words, renaming files, a small web server, retrying a failed request,
    a to-do list, a calculator, finding prime numbers, reading a log, a game of tic-tac-toe,
    converting temperatures, finding duplicates, a rate limiter, a shopping cart, a timer,
    checking disk space, multiplying matrices, walking a graph, a password checker, sending mail
"""
FORMATS = "a JSON object, a JSON list, a YAML file, a CSV file, a Markdown table, an XML document"
RECORDS = """
    books with their authors and years, planets, orders in a shop, students and their grades,
    countries and their capitals, the settings of a web application, a week of meals, flights,
    the steps of a build pipeline, films, user accounts, the services of a Docker project, animals,
    products with prices, weather readings, the routes of an API, songs, a database's settings
"""
# Beside those of workloads.py. A few replies that repeat themselves would sway a small sample.
MEASURED_PROMPTS = """
    Why is the sky blue?
    My landlord has not returned my deposit. What should I do?
    Summarise the plot of Hamlet.
    Plan a weekend in Lisbon for two people.
    Draft a cover letter for a post as a nurse.
    How do tides work?
    Suggest a birthday present for a ten-year-old, and say why.
    What happened during the French Revolution?
    I have eggs, rice and onions. What can I cook?
    What is the difference between a process and a thread?
    Implement merge sort in Python and state its complexity.
    My Python script raises a KeyError. How do I find the cause?
    How do I undo my last commit in git?
    Implement a React component with a button that counts clicks.
    Which regular expression matches a phone number? Show it in use.
    How can I load a spreadsheet with pandas and plot one column?
    Implement a Python decorator that logs each call's arguments.
    Build an HTML page with a login form.
    Create a package.json for a command-line tool.
    I need a Dockerfile for a Flask application.
    Draw up an agenda for a one-hour team meeting, with times.
    Create a Makefile for a project with three C files.
    Make a packing checklist for a camping trip.
    Design the tables of a hotel's booking system.
    Produce a changelog for version 2.0 of a photo editor.
    Create an nginx configuration for a reverse proxy.
    Outline a ten-slide presentation about a new bicycle.
"""
MEASURED_TOKENS = 160
CONTEXTS = (0, 500, 4000)
LOADING = {"quantization": "8bit", "dense_precision": "8bit", "max_model_len": 4608}


def _items(text):
    return [" ".join(item.split()) for item in text.split(",")]


def training_prompts():
    chance, subjects = random.Random(0), _items(SUBJECTS)
    prompts = [
        question.format(subject, chance.choice(subjects))
        for question, subject, _ in itertools.product(QUESTIONS, subjects, range(4))
    ]
    prompts += [
        request.format(action, thing)
        for request, action, thing in itertools.product(REQUESTS, _items(ACTIONS), _items(THINGS))
    ]
    prompts += [
        request.format(language, program)
        for request in ("Write {} code for {}.", "Show a commented {} example of {}.")
        for language, program in itertools.product(_items(LANGUAGES), _items(PROGRAMS))
    ]
    prompts += [
        request.format(form, records)
        for request in ("Write {} of {}.", "Make up {} of {}.", "Show me {} that describes {}.")
        for form, records in itertools.product(_items(FORMATS), _items(RECORDS))
    ]
    # A few long ones, on chapters that the measurement does not read.
    chapters = [text for text in topics.values() if len(text) > 2000 and text not in prose()]
    prompts += [f"{text[:12000]}\n\n{chance.choice(prompts)}" for text in chapters[:24]]
    return list(dict.fromkeys(prompts))


def held_out():
    own = map(str.strip, MEASURED_PROMPTS.strip().splitlines())
    return [*WORKLOADS["prose"], *WORKLOADS["new code"], *WORKLOADS["structured"], *own]


def tokens_per_round(model, context):
    """Each prompt follows enough unrelated text to make `context` tokens."""
    tokenizer, decoded = engine_of(model).info.tokenizer, []
    filler = tokenizer.decode(tokenizer.encode(prose(), add_special_tokens=False)[:context])
    for prompt in held_out():
        messages = [{"role": "user", "content": f"{filler}\n\n{prompt}".strip()}]
        decoded += list(model.stream(messages, temperature=0, max_tokens=MEASURED_TOKENS))[1:]
    return f"{sum(len(part.token_ids) for part in decoded) / len(decoded):.3f}"


def acceptance_row(target, drafter):
    with load(target, speculative_config={"model": drafter, "adaptive": False}, **LOADING) as model:
        return drafter, *(tokens_per_round(model, context) for context in CONTEXTS)


def measure(model, drafters):
    print_table(
        "Tokens a round of DFlash alone at its full depth, by the tokens before the prompt",
        ["Drafter", *map(str, CONTEXTS)],
        (acceptance_row(model, drafter) for drafter in drafters),
    )
    with started({"planner": {"model": drafters[0]}}, partial(load, model), **LOADING) as models:
        races = [race(models, [prompt], {"temperature": 0}, seed=0) for prompt in held_out()]
    header = ["Plain tok/s", "Planner, overall", "Planner, median"]
    row = [f"{figure:.2f}" for figure in summary(races)]
    print_table("With the planner and ngram, times plain; outputs are equal", header, [row])


def main(parser, words):
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prompts")
    measuring = commands.add_parser("measure")
    measuring.add_argument("model")
    measuring.add_argument("drafters", nargs="+", help="the first is also timed")
    arguments = parser.parse_args(words)
    if arguments.command == "measure":
        measure(arguments.model, arguments.drafters)
        return
    for prompt in training_prompts():
        print(json.dumps({"messages": [{"role": "user", "content": prompt}]}))
