import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.chat.tools.schema import ANY, Parameters
from leadout.chat.tools.values import typed_json

NULLABLE = {"type": ["string", "null"]}


def typed(schema, text):
    parameters = Parameters({"properties": {"k": schema}, "$defs": {"a/b": NULLABLE}})
    return json.dumps(json.loads(typed_json(text, parameters.types("k"))))


@pytest.mark.parametrize(
    "schema",
    [
        NULLABLE,
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        {"oneOf": [{"enum": ["nullable", "42"]}, {"const": None}]},
        {"$ref": "#/$defs/a~1b"},
        {"allOf": [{"$ref": "#/$defs/a~1b"}, {}]},
        {"type": "string", "nullable": True},
    ],
)
def test_a_nullable_string_is_null_only_when_it_says_so(schema):
    results = [typed(schema, text) for text in ("null", "nullable", "42", ' "x" ')]
    assert results == ["null", '"nullable"', '"42"', r'" \"x\" "']


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "integer"}, " 3\n", "3"),
        ({"type": "integer"}, " three ", '"three"'),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "array"}, "['a', (1, None)]", '["a", [1, null]]'),
        ({"type": "array"}, "{1, 2}", '"{1, 2}"'),
        ({"type": "array"}, "[" * 999, json.dumps("[" * 999)),
        ({"type": ["string", "number"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "7.5", '"7.5"'),
        ({"type": ["string", "number"]}, "1.10", '"1.10"'),
        ({"type": ["string", "number"]}, "7\n", r'"7\n"'),
        ({"type": ["string", "array"]}, "1, 2", '"1, 2"'),
        ({"type": ["string", "array"]}, "[1,2]", "[1, 2]"),
        (NULLABLE, "None", '"None"'),
        ({"type": "number"}, "1.10", "1.1"),
        ({"$ref": "#/properties/k"}, "7", "7"),
        ({}, " C:\\dir ", r'" C:\\dir "'),
    ],
)
def test_values_are_decoded_but_never_coerced(schema, text, expected):
    assert typed(schema, text) == expected


def test_arguments_are_found_through_the_root_of_the_schema():
    text = {"properties": {"k": {"type": "string"}}}
    for root in (
        {"$ref": "#/definitions/t", "definitions": {"t": text}},
        {"allOf": [text]},
        {"anyOf": [text, {"additionalProperties": False}]},
        {"oneOf": [{"properties": {"other": {}}}, text]},
        {"anyOf": [{"required": ["k"]}, {"allOf": [{"oneOf": [text]}]}]},
        {"additionalProperties": {"type": "string"}},
    ):
        assert Parameters(root).types("k") == {"string"}


def test_long_and_branching_chains_of_references_end():
    links = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in "ab"]} for n in range(2000)}
    assert Parameters({"$defs": links, "$ref": "#/$defs/0"}).types("k") == ANY


KEYWORDS = ["type", "enum", "const", "$ref", "anyOf", "allOf", "properties", "required", "k"]
MALFORMED = st.recursive(
    st.sampled_from([None, True, False, 1, "string", "k", "#", "#/allOf/0", "#/properties/k"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(KEYWORDS), MALFORMED))
def test_any_json_serves_as_a_schema(schema):
    parameters = Parameters(schema)
    assert parameters.types("k") <= ANY
    assert all(isinstance(key, str) for key in parameters.keys)
