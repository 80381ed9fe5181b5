"""`output=`: the answer as a validated object."""

import asyncio
import gc
import json
import subprocess
import sys
from datetime import date
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr, create_model, field_validator

from tests.support.turns import KEY, assert_replays, phases, pipeline, plan, scripted
from toolaware import ConfigError, TurnResult, tool
from toolaware.guards import Redactor
from toolaware.llm import LLMReply
from toolaware.testing import Recording, replay


class Invoice(BaseModel):
    """The invoice that was asked for."""

    model_config = ConfigDict(strict=True)

    due: date
    total: int = Field(alias="amount")
    contact: str = "none@example.com"

    @field_validator("contact")
    @classmethod
    def _is_an_address(cls, contact):
        assert "@" in contact, "not an address"
        return contact


GOOD = {"due": "2027-01-31", "amount": 40}
INVOICE = Invoice(due=date(2027, 1, 31), amount=40)


@tool(read_only=True)
def look(number: int) -> dict:
    return GOOD


@tool()
def pay() -> str:
    return "paid"


@pytest.mark.parametrize("mode", ["full", "fast"])
@pytest.mark.parametrize("steps", [(), (("look", {"number": 7}),)])
async def test_the_answer_is_an_instance_from_the_composer_s_call(mode, steps):
    p = pipeline(llm := scripted(*steps, composer=GOOD), [look], mode=mode)
    events = [event async for event in p.stream("Invoice 7", output=Invoice)]
    turn = events[-1].result
    assert (turn.status, turn.output, json.loads(turn.reply)) == ("completed", INVOICE, GOOD)
    assert "".join(event.delta for event in events if event.type == "text") == turn.reply
    call = llm.calls[-1]
    assert (call.phase, call.schema["description"]) == ("composer", "The invoice that was asked for.")
    assert turn.public()["output"] == INVOICE.model_dump(mode="json")
    assert TurnResult.model_validate_json(turn.model_dump_json()).output == INVOICE
    replayed = await replay(Recording.from_audit(await p.audit(turn.correlation_id)))
    assert replayed.same and replayed.result.output == INVOICE


async def test_with_no_output_there_is_none():
    turn = await pipeline(scripted()).run("Hi")
    assert turn.output is None and "output" not in turn.public()


async def test_there_is_one_repair_and_the_user_sees_nothing_of_the_first_try():
    bad = {**GOOD, "contact": "nobody"}
    p = pipeline(
        llm := scripted(composer=[bad, f"<think>{json.dumps(bad)}</think>```json\n{json.dumps(GOOD)}\n```"])
    )
    turn = await p.run("Invoice 7", output=Invoice)
    assert turn.output == INVOICE and "nobody" not in turn.reply
    assert "contact" in llm.calls[-1].messages[-1].content
    await assert_replays(p, turn)
    turn = await pipeline(llm := scripted(composer=bad)).run("Invoice 7", output=Invoice)
    assert (turn.status, turn.error.code, turn.output, phases(llm)) == (
        "failed",
        "bad_output",
        None,
        ["composer"] * 2,
    )


async def test_a_cut_answer_is_no_answer():
    llm = scripted(composer=LLMReply(json.dumps(GOOD), finish="length"))
    turn = await pipeline(llm).run("Invoice 7", output=Invoice)
    assert (turn.status, turn.error.code, turn.output) == ("failed", "output_cut", None)


async def test_a_question_to_the_user_comes_with_no_answer():
    llm = scripted(selector=plan(("look", {"number": 1}), ("look", {})), composer=GOOD)
    turn = await pipeline(llm, [look]).run("That invoice", output=Invoice)
    assert (turn.status, turn.output) == ("needs_input", None)


@pytest.mark.parametrize(("text", "expected"), [(json.dumps(GOOD), INVOICE), ("Forty.", None)])
async def test_a_swapped_composer_is_held_to_the_class(text, expected):
    class Composer:
        async def compose(self, turn, context, summary):
            yield text

    turn = await pipeline(scripted(), composer=Composer()).run("Invoice 7", output=Invoice)
    assert (turn.output, turn.status) == (expected, "completed" if expected else "failed")


async def test_a_masked_value_is_restored_before_it_is_validated_and_the_turn_replays():
    llm = scripted(composer={**GOOD, "contact": "[EMAIL_1]"})
    p = pipeline(llm, redactor=Redactor(mask_for_model=True))
    turn = await p.run("The invoice of ada@example.com", output=Invoice)
    assert turn.output.contact == "ada@example.com"
    p = pipeline(scripted(composer={**GOOD, "contact": "ada@example.com"}))
    await assert_replays(p, await p.run("Ada's invoice", output=Invoice))


@pytest.mark.parametrize("output", [dict, INVOICE, list[Invoice], RootModel[list[int]]])
async def test_what_is_no_model_with_fields_is_refused_with_the_remedy(output):
    with pytest.raises(ConfigError, match="Pass a pydantic model"):
        await pipeline(scripted()).run("Hi", output=output)


def paying(store):
    llm = scripted(("pay", {}), composer=GOOD)
    return pipeline(llm, [pay], {"confirm": ["pay"]}, store=store, secret_key=KEY)


async def test_other_pipelines_resume_and_poll_it_as_an_instance(tmp_path):
    store = f"sqlite:///{tmp_path}/t.db"
    async with paying(store) as first, paying(store) as second:
        paused = await first.run("Pay it", user="ada", output=Invoice)
        assert (paused.status, paused.output) == ("needs_approval", None)
        assert (await second.resume(paused.correlation_id, user="ada", approve=["s1"])).output == INVOICE
        await assert_replays(second, paused)
        name = await first.submit("Pay it", user="ada", output=Invoice)
        assert [event async for event in first.watch(name, user="ada")][-1].result.status == "needs_approval"
        await first.resume(name, user="ada", approve=["s1"])
        assert (await second.poll(name, user="ada")).output == INVOICE


def pick_from(allowed):
    class Pick(BaseModel):
        order: int

        @field_validator("order")
        @classmethod
        def _is_theirs(cls, order):
            assert order in allowed
            return order

    return Pick


async def test_each_turn_is_held_to_its_own_class_of_that_name():
    p = pipeline(scripted(composer={"order": 2}))
    ann, bob = await asyncio.gather(*(p.run("Pick", output=pick_from([n])) for n in (1, 2)))
    assert (ann.error.code, bob.output.order) == ("bad_output", 2)


class Price(BaseModel):
    cents: int
    code: SecretStr

    @field_validator("cents")
    @classmethod
    def _from_euros(cls, euros):
        return euros * 100


async def test_a_stored_answer_is_validated_once_also_with_a_class_that_only_the_turn_holds():
    p = pipeline(scripted(composer={"cents": 2, "code": "blue"}))
    name = await p.submit("Price it", user="ada", output=create_model("Offer", __base__=Price))
    gc.collect()
    assert [event async for event in p.watch(name, user="ada")][-1].result.status == "completed"
    output = (await p.poll(name, user="ada")).output
    assert (output.cents, output.code.get_secret_value()) == (200, "blue")


RESUME = """
import sys
from tests.support.turns import KEY, pipeline, scripted
from toolaware import tool
p = pipeline(scripted(composer={"total": 40}), [tool(name="pay")(lambda: "paid")], store=sys.argv[1], secret_key=KEY)
print(repr(p.sync.resume("1", user="ada", approve=["s1"]).output))
"""


@pytest.mark.heavy
async def test_another_process_imports_the_class_or_leaves_the_turn_paused(tmp_path, monkeypatch):
    (tmp_path / "bills.py").write_text("import pydantic\nclass Bill(pydantic.BaseModel):\n    total: int\n")
    monkeypatch.syspath_prepend(tmp_path)
    from bills import Bill

    async with paying(store := f"sqlite:///{tmp_path}/t.db") as p:
        await p.run("Pay it", user="ada", correlation_id="1", output=Bill)

    def resume(lead):
        command = [sys.executable, "-c", lead + RESUME, store]
        return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])

    assert "bills:Bill, which this process does not have" in resume("").stderr
    assert resume(f"import sys; sys.path.append({str(tmp_path)!r})").stdout.strip() == "Bill(total=40)"


class Receipt(BaseModel):
    shop: Annotated[str | None, "Name of the shop"] = None


@pytest.mark.parametrize("first", ['{"Receipt": {"shop": "Lidl"}}', '{"type": "object"} so {"shop": "Lidl"}'])
async def test_an_object_with_none_of_the_fields_is_not_an_empty_answer(first):
    llm = scripted(composer=[first, '{"shop": "Lidl"}'])
    assert (await pipeline(llm).run("Read it", output=Receipt)).output == Receipt(shop="Lidl")
    assert "Name of the shop" in llm.calls[-1].text
