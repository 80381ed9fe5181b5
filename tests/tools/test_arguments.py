import json
from datetime import date
from inspect import Parameter
from typing import Literal, Optional

import pytest

from toolaware import tool
from toolaware.tools.arguments import Argument, is_plain, model_of, plain_schema, schema_of

HINTS = [
    *(str, float, date, list, dict, list[str], dict[str, list[int]], int | str, str | int, Optional[bool]),  # noqa: UP045
    *(Literal["a", "b"], Literal["b", "a"] | None, Literal[1], Literal[True]),
]
DEFAULTS = [Parameter.empty, None, 1, True, 1.0, "a", float("nan")]


@pytest.mark.parametrize("hint", HINTS, ids=repr)
def test_the_schema_of_plain_arguments_is_that_of_their_model_word_for_word(hint):
    for at, default in enumerate(DEFAULTS):
        arguments = [Argument("title", hint, default, "What it is." if at % 2 else None)]
        arguments += [Argument("a", int, Parameter.empty, None)] * (at % 3 == 0)
        assert all(map(is_plain, arguments))
        for is_open in (False, True):
            made = plain_schema(arguments, is_open)
            assert json.dumps(made) == json.dumps(schema_of(model_of(arguments, is_open)))


def test_tools_share_no_part_of_their_schemas():
    def first(tags: list[str]) -> list[str]: ...

    tool(first).parameters["properties"]["tags"]["items"]["type"] = "integer"
    assert tool(first).parameters["properties"]["tags"]["items"] == {"type": "string"}
