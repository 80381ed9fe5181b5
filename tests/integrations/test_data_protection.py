import json
import random
import re

import pytest

from tests.support.turns import KEY, SUMMARY, audit_text, codes, pipeline, plan, prompt, scripted
from toolaware import ConfigError, Settings, ToolContext, ToolError, User
from toolaware.guards import Flag, KeywordScreen, Redactor
from toolaware.integrations.data_protection import DataProtectionTools

SECRET = "sk-" + "ant-" + "Zq8Lm2Xv9Rt4Wn6Yb1Kc"
TEXT = "Project Falcon, ada@example.com"
TOKEN = re.compile(r"enc1[a-z2-7]{45,}")
OFFICER = User("olga", roles=["officer"])
GATE = {"allow": ["data.protect"], "roles": {"officer": ["data.unprotect"]}}
masking = pytest.mark.parametrize("mask", [False, True])


def by_name(**keywords):
    return {each.name: each for each in DataProtectionTools(**keywords)}


def protect(text, key=KEY):
    return by_name(secret_key=key)["data.protect"](text, ToolContext())


async def call(name, text, mask=False, **keywords):
    tools = DataProtectionTools(**{"secret_key": KEY, **keywords})
    app = pipeline(scripted((name, {"text": text})), tools, redactor=Redactor(mask_for_model=mask))
    return await app.run("Please")


def copying(name, pattern):
    """A scripted selector that copies the argument from its prompt, as a model would."""
    return lambda request: plan((name, {"text": re.findall(pattern, request.text)[-1]}))


@masking
async def test_redacted_text_reaches_the_user_with_its_placeholders(mask):
    llm = scripted(selector=copying("data.redact", "<<(.*)>>"))
    app = pipeline(llm, DataProtectionTools(), redactor=Redactor(mask_for_model=mask))
    turn = await app.run(f"Redact <<Mail ada@example.com the key {SECRET} today>>")
    assert turn.public()["reply"] == "Done.\n\nMail [EMAIL_1] the key [SECRET_1] today"


async def test_classify_gives_kinds_places_and_scores_but_no_value():
    text = f"{'word ' * 300}ada@example.com and {SECRET}"
    found = (await call("data.classify", text)).public()["tool_results"][0]["result"]
    assert [(each["kind"], text[each["start"] : each["end"]]) for each in found] == [
        ("EMAIL", "ada@example.com"),
        ("SECRET", SECRET),
    ]
    assert all(each.keys() == {"kind", "start", "end", "score"} and each["score"] > 0 for each in found)


async def test_a_failed_detector_is_an_error_and_not_a_finding():
    turn = await call("data.classify", "Ada", redactor=Redactor(detectors=[lambda text: 1 / 0]))
    assert "A detector failed" in turn.trace.steps[0].error


@pytest.mark.parametrize(
    ("text", "verdict", "found"),
    [
        ("hello", "pass", []),
        ("a refund", "flag", ["refund"]),
        ("a refund on the merger", "block", ["refund", "keyword"]),
        ("crash", "block", ["screen_failed"]),
        ("nonsense", "block", ["screen_failed"]),
    ],
)
async def test_check_runs_every_screen_and_keeps_their_data_back(text, verdict, found):
    async def refunds(message, context):
        return Flag("refund", {"queue": "internal"}) if "refund" in message else None

    def faulty(message, context):
        return 1 / 0 if message == "crash" else message == "nonsense" or None

    turn = await call("data.check", text, screens=[refunds, KeywordScreen(["merger"], "No."), faulty])
    result = turn.trace.steps[0].result
    assert (result["verdict"], [each["code"] for each in result["findings"]]) == (verdict, found)
    assert "internal" not in json.dumps(result)


@masking
@pytest.mark.parametrize("mode", ["fast", "full"])
@pytest.mark.parametrize(
    ("wording", "later"),
    [
        ("Done.", "pasted"),
        ("Your token is {}.", "from history"),
        ("Token: `{}`", "by reference"),
        ("secret = **{}**", "pasted"),
    ],
)
async def test_a_token_reaches_the_user_exactly_and_works_in_a_later_turn(mask, mode, wording, later):
    def say(request):
        return wording.format(TOKEN.findall(request.text)[-1])

    again = plan(("data.unprotect", {"text": "{{prev.s1}}"}))
    llm = scripted(
        selector=[
            copying("data.protect", "<<(.*)>>"),
            again if later == "by reference" else copying("data.unprotect", TOKEN),
        ],
        summarizer=[lambda request: {**SUMMARY, "short_summary": say(request)}, SUMMARY],
        composer=[say, "Here it is."],
    )
    redactor = Redactor(mask_for_model=mask)
    app = pipeline(llm, DataProtectionTools(secret_key=KEY), GATE, redactor=redactor, mode=mode)
    events = [event async for event in app.stream(f"Protect <<{TEXT}>>", user=OFFICER, conversation_id="c1")]
    first = events[-1].result
    token = first.trace.steps[0].result
    streamed = "".join(event.public()["delta"] for event in events if event.type == "text")
    assert streamed == first.public()["reply"] == f"{wording.format(token)}\n\n{token}"
    assert "Falcon" not in await audit_text(app, first)

    if later == "pasted":
        second = await app.run(f"Unprotect this token: {token}", user=OFFICER)
    else:
        second = await app.run("Unprotect it", user=OFFICER, conversation_id="c1")
    assert second.public()["reply"] == f"Here it is.\n\n{TEXT}"
    assert "Falcon" not in prompt(llm, "router")  # which is shown the stored conversation
    assert any("ada@example.com" in each.text for each in llm.calls) != mask


async def test_a_submitted_turn_keeps_its_token():
    llm = scripted(("data.protect", {"text": TEXT}))
    app = pipeline(llm, DataProtectionTools(secret_key=KEY))
    *_, done = [event async for event in app.watch(await app.submit("Please", user="ada"), user="ada")]
    assert by_name(secret_key=KEY)["data.unprotect"](done.result.reply) == f"Done.\n\n{TEXT}"


@pytest.mark.parametrize(
    "text", ["e", "enc1", "result", "12", " two\r\nlines ", "😀" * 625], ids=lambda t: t[:6]
)
async def test_any_text_comes_back_exactly(text):
    token = (await call("data.protect", text)).public()["reply"].removeprefix("Done.\n\n")
    assert (await call("data.unprotect", token)).trace.steps[0].result == text


def test_the_redactor_finds_nothing_in_a_token():
    rng, tools, redactor = random.Random(1), by_name(secret_key=KEY), Redactor()
    for _ in range(1000):
        token = tools["data.protect"]("x" * rng.randint(1, 200), ToolContext())
        assert redactor.find(f"{rng.choice(['', 'call ', 'card ', 'Bearer ', 'password: '])}{token}") == []


async def test_only_the_granted_role_sees_or_runs_unprotect():
    llm = scripted(("data.unprotect", {"text": protect(TEXT)}))
    turn = await pipeline(llm, DataProtectionTools(secret_key=KEY), GATE).run("Unprotect it", user="ada")
    assert codes(turn) == ["denied"]
    assert "Falcon" not in turn.model_dump_json()
    assert "decrypt" not in prompt(llm, "selector")


async def test_an_unprotected_secret_reaches_the_program_but_not_the_reply():
    turn = await call("data.unprotect", protect(SECRET))
    assert turn.trace.steps[0].result == SECRET
    assert SECRET not in json.dumps(turn.public())


def test_every_change_to_a_token_is_refused():
    token, unprotect = protect("Falcon"), by_name(secret_key=KEY)["data.unprotect"]
    changed = [
        token[:at] + new + token[at + 1 :] for at in range(len(token)) for new in ("a", "b", "Z", "0", "")
    ]
    for each in {*changed, token + "a", *(token[:end] for end in range(len(token)))} - {token}:
        with pytest.raises(ToolError, match=r"changed or cut short|no protected token"):
            unprotect(each)


async def test_old_keys_still_read_and_a_dropped_key_is_a_clear_error():
    old, new = protect("one"), KEY[::-1]
    settings = Settings(secret_key=new, old_secret_keys=[KEY])
    turn = await call("data.unprotect", f"{old}, {protect('two', new)}", secret_key=None, settings=settings)
    assert turn.trace.steps[0].result == "one, two"
    assert (
        "key is no longer configured"
        in (await call("data.unprotect", old, secret_key=new)).trace.steps[0].error
    )


async def test_text_past_the_limit_is_refused():
    assert "a token holds 2,500" in (await call("data.protect", "é" * 1251)).trace.steps[0].error
    assert codes(await call("data.redact", "x" * 100_001)) == ["invalid_args"]


def test_the_tools_offered_follow_what_is_configured(monkeypatch):
    assert list(by_name(name="dlp")) == ["dlp.redact", "dlp.classify"]
    monkeypatch.setenv("TOOL_AWARE_SECRET_KEY", KEY)
    assert list(by_name(screens=[KeywordScreen("x")]))[2:] == ["data.check", "data.protect", "data.unprotect"]
    with pytest.raises(ConfigError, match="32 characters"):
        DataProtectionTools(secret_key="")
    with pytest.raises(ConfigError, match="KeywordScreen"):
        DataProtectionTools(screens=["merger"])
