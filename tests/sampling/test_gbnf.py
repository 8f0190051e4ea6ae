"""GBNF grammars accept what llama.cpp's would, judged by Python's `re` and `json`."""

import itertools
import json
import random
import re

import pytest

from leadout.errors import RequestError
from leadout.sampling.grammar import GrammarCompiler
from leadout.sampling.params import Grammar
from support.chat_models import tokenizer

COMPILER = GrammarCompiler(tokenizer(), [0])


def accepts(grammar, text):
    constraint = COMPILER.compile(grammar)
    try:
        for token in tokenizer().encode(text, add_special_tokens=False):
            constraint.advance(token)
    except RequestError:
        return False
    return bool(constraint.allowed()[0] & 1)


def expression(rng, depth):
    """The same language in GBNF and as a regular expression."""
    if not depth or rng.random() < 0.2:
        leaves = ('"a"', "a"), ('"ab"', "ab"), ('"b"', "b"), ("[ab]", "[ab]"), ("[^a]", "[^a]")
        return rng.choice(leaves)
    (left, pattern), (right, other) = expression(rng, depth - 1), expression(rng, depth - 1)
    joint = rng.choice(["|", "", "", "*", "+", "?", "{2}", "{1,2}", "{2,}"])
    if joint in ("|", ""):
        return f"({left} {joint} {right})", f"({pattern}{joint}{other})"
    return f"({left}){joint}", f"({pattern}){joint}"


@pytest.mark.parametrize("recursion", ["", '| "!" root'])
def test_random_grammars_match_as_regular_expressions_do(recursion):
    rng = random.Random(0)
    texts = ["".join(each) for n in range(5) for each in itertools.product("ab", repeat=n)]
    for _ in range(40):
        (first, pattern), (second, other) = expression(rng, 2), expression(rng, 2)
        source = f"root ::= one two {recursion}\none ::= {first}\ntwo ::= {second}"
        grammar = Grammar("gbnf", source)
        for text in texts:
            assert accepts(grammar, text) == bool(re.fullmatch(pattern + other, text)), source


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= line "."\nline ::= [^\\n]+', "Hi. There.", "Hi"),
        (r'root ::= "\u0041\x42\U0001F642\[\]\"\\\t"', 'AB🙂[]"\\\t', "AB"),
        (r"root ::= [^\u0000-\u001F]+", "é a", "a\n"),
        ('root ::= "a" . "b"', "a\nb", "ab"),
        (r"root ::= [a&&b~~/\[\]^-]+", "&~/[]^-", "c"),
        (
            'root ::= start 1st a-b a_b\nstart ::= "s"\n1st ::= "1"\na-b ::= "-"\na_b ::= "_"',
            "s1-_",
            "",
        ),
        ('# start: x\nroot ::= (\n  "a" | # or\n  ""\n) "#"', "#", "a"),
        ('root ::= "(" root* ")"', "(()(()))", "(()"),
    ],
)
def test_escapes_classes_names_and_comments(source, good, bad):
    grammar = Grammar("gbnf", source)
    assert (accepts(grammar, good), accepts(grammar, bad)) == (True, False)


def chain(rule, count):
    return "\n".join(rule.format(index, index + 1) for index in range(count))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('other ::= "a"', "'root' is not defined"),
        ("root ::= word", "'word' is not defined"),
        ('root ::= ("a"', r"Expected '\)' at line 2"),
        ('root ::= "a\\', "Invalid escape"),
        (r'root ::= "\uD800"', "not a character"),
        ("root ::= [z-a]", "not valid"),
        pytest.param("root ::= " + "(" * 5000, "nested too deeply", id="brackets"),
        pytest.param(
            "root ::= a0\na5000 ::= [y]\n" + chain("a{} ::= [x] a{}?", 5000), "may nest", id="chain"
        ),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(source, cause):
    with pytest.raises(RequestError, match=cause):
        COMPILER.compile(Grammar("gbnf", source))


@pytest.mark.parametrize("last", [{"type": "null"}, {"$ref": "#"}])
def test_a_chain_of_references_that_would_overflow_the_stack_is_refused(last):
    def schema(count):
        links = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(count)}
        whole = {"$ref": "#/$defs/0", "$defs": links | {f"{count}": last}}
        return Grammar("json_schema", json.dumps(whole))

    assert accepts(schema(200), "[[]]")
    with pytest.raises(RequestError, match="references may nest"):
        COMPILER.compile(schema(4000))
