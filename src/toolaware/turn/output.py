"""The typed answer that a caller asks for with `output=`."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from itertools import islice
from typing import Any

from pydantic import BaseModel, ValidationError

from toolaware._support.json_schema import location, without_titles
from toolaware._support.json_values import as_json
from toolaware.dto import outputs
from toolaware.errors import ConfigError
from toolaware.llm.reading.parsing import MAX_CANDIDATES, Unreadable, after_reasoning, json_values
from toolaware.turn.journal import OutputType

INSTRUCTION = "Give your answer as one JSON object that fits this JSON Schema, with no other text: "


def output_type(model: object) -> OutputType:
    remedy = "Pass a pydantic model with fields, such as output=Invoice; put a list in a field of one."
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ConfigError(f"output is {model!r:.100}. {remedy}")
    try:
        name, schema = outputs.describe(model)
    except Exception as error:
        raise ConfigError(f"output={model.__name__} has no JSON Schema ({error}). {remedy}") from error
    if "$ref" in schema:  # it refers to itself
        schema = {**schema["$defs"][schema["$ref"].rpartition("/")[2]], "$defs": schema["$defs"]}
    if schema.get("type") != "object":
        raise ConfigError(f"output={model.__name__} is no JSON object, as providers need. {remedy}")
    return OutputType(name=name, json_schema={**without_titles(schema), "title": model.__name__})


def class_of(output: OutputType) -> type[BaseModel]:
    """The class, also in a process that did not start the turn."""
    if (model := outputs.loaded(output.name)) is None:
        with suppress(ImportError):
            import_module(output.name.partition(":")[0])
        if (model := outputs.loaded(output.name)) is None:
            raise ConfigError(
                f"This turn answers with {output.name.partition('#')[0]}, which this process does not have. "
                "Define the class at the top of a module that every process can import; for a generic one, "
                "as in `class ItemPage(Page[Item]): pass`."
            )
    return model


def validated(model: type[BaseModel], value: Any) -> BaseModel:
    """By JSON's rules, under which a strict model takes a date as text."""
    try:
        answer = model.model_validate_json(as_json(value))
    except ValidationError as error:
        raise Unreadable(
            "; ".join(f"{location(e['loc'])}: {e['msg']}" for e in error.errors()[:10])
        ) from None
    if value and model.model_fields and not answer.model_fields_set:  # all of it was ignored
        raise Unreadable("the object has none of the schema's fields at its top level")
    return answer


def read(text: str, validate: Callable[[Any], BaseModel]) -> tuple[Any, BaseModel]:
    """The first JSON in `text` that is a valid answer, and that answer. Raises `Unreadable`."""
    problem = Unreadable("it holds no JSON object")
    for value in islice(json_values(after_reasoning(text)), MAX_CANDIDATES):
        try:
            return value, validate(value)
        except Unreadable as error:
            problem = error
    raise problem
