from copy import deepcopy

import pytest
from jsonschema import Draft202012Validator

from tests.support.model_calls import ask
from tests.support.wire import Wire
from toolaware.llm import ToolSpec
from toolaware.llm.schemas import strict_schema, tool_schema
from toolaware.tools.tool import Tool

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/definitions/Node"}, {"type": "null"}]}},
}
TREE = {"type": "object", "properties": {"a": {"$ref": "#/definitions/Node"}}, "definitions": {"Node": NODE}}

# A schema, arguments that fit it, and arguments that must still be seen not to.
AWKWARD = {
    "no properties": ({"type": "object"}, {}, []),
    "open dictionary": ({"additionalProperties": NUMBER}, {"a": 1}, {"a": "x"}),
    "no items": ({"properties": {"a": {"type": ["array", "null"]}}}, {"a": [1, "x"]}, {"a": 1}),
    "tuple": ({"properties": {"a": {"type": "array", "items": [TEXT, NUMBER]}}}, {"a": ["x", 1]}, {"a": [1]}),
    "draft-04": ({"properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}}, {"a": 1}, {"a": 0}),
    "recursive": (TREE, {"a": {"next": {"next": None}}}, {"a": {"next": {"next": 1}}}),
    "root reference": ({"properties": {"a": {"$ref": "#"}}}, {"a": {"a": {}}}, {"a": {"a": 1}}),
    "sibling reference": ({"properties": {"é": TEXT, "b": {"$ref": "#/properties/é"}}}, {"b": "x"}, {"b": 1}),
    "top reference": ({"$ref": "#/$defs/A", "$defs": {"A": {"required": ["a"]}}}, {"a": 1}, {}),
    "allOf": ({"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}]}, {"a": "x"}, {}),
    "oneOf": (
        {"oneOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"a": NUMBER}}]},
        {"a": 1},
        {"a": []},
    ),
    "keywords as names": (
        {"properties": {"id": TEXT, "$schema": True, "items": TEXT}},
        {"id": "x"},
        {"id": 1},
    ),
}


@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible"])
async def test_awkward_schemas_can_be_offered_and_are_not_changed_in_place(provider):
    tools = [Tool(name, "", schema, print) for name, (schema, _, _) in AWKWARD.items()]
    before = deepcopy([tool.parameters for tool in tools])
    with Wire("Hi") as wire:
        await ask(wire.llm(provider), tools=tuple(ToolSpec(t.name, "", t.parameters) for t in tools))
    assert len(wire.requests[0].tools) == len(AWKWARD)
    assert [tool.parameters for tool in tools] == before


@pytest.mark.parametrize("case", AWKWARD)
def test_an_offered_schema_keeps_its_meaning(case):
    schema, good, bad = AWKWARD[case]
    offered = Draft202012Validator(tool_schema(Tool("t", "", schema, print).parameters, plain_keys=True)[0])
    assert offered.is_valid(good) and not offered.is_valid(bad)


def test_a_rule_that_cannot_stand_at_the_top_is_kept_in_words():
    schema, _ = tool_schema({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, plain_keys=False)
    assert list(schema["properties"]) == ["a", "b"] and "required" not in schema
    assert '{"required":["b"]}' in schema["description"]


@pytest.mark.parametrize(
    "field", [{}, {"type": "object"}, {"type": "array"}, {"type": "object", "additionalProperties": TEXT}]
)
def test_free_form_values_are_never_made_strict(field):
    assert strict_schema({"type": "object", "properties": {"a": field}}) is None


def test_recursion_is_strict_for_openai_only():
    assert strict_schema(TREE)["$defs"]["Node"]["additionalProperties"] is False
    assert strict_schema(TREE, narrow=True) is None
