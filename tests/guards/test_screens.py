import pytest

from tests.support.turns import audit_text, pipeline, scripted
from toolaware.guards import Block, Flag, KeywordScreen, RateLimiter
from toolaware.testing import FakeLLM

EMERGENCY = KeywordScreen(["chest pain", "can't breathe", "胸痛"], reply="Call 112 now.", code="emergency")


async def test_a_block_ends_the_turn_with_its_own_reply_also_for_a_user_over_quota():
    llm = scripted()
    chat = pipeline(llm, screens=[EMERGENCY], rate_limiter=RateLimiter(turns="1/hour"))
    await chat.run("Hi", user="ada")
    turn = await chat.run("I have chest pain", user="ada")
    assert (turn.status, turn.reply, turn.error.code, len(llm.calls)) == (
        "blocked",
        "Call 112 now.",
        "emergency",
        1,
    )
    assert turn.screens[0].data == {"keywords": ["chest pain"]}
    assert '"verdict": "block"' in await audit_text(chat, turn)


async def test_a_flag_reaches_the_host_but_not_the_browser_and_the_turn_goes_on():
    async def flag(message, ctx):
        return Flag("escalate", {"who": ctx.user.id, "deps": ctx.deps})

    turn = await pipeline(scripted(), screens=[lambda message, ctx: None, flag]).run("Hi", user="ada", deps=1)
    assert (turn.status, turn.screens[0].code, turn.screens[0].data) == (
        "completed",
        "escalate",
        {"who": "ada", "deps": 1},
    )
    assert "escalate" not in str(turn.public())


@pytest.mark.parametrize("screen", [lambda message, ctx: 1 / 0, lambda message, ctx: False])
async def test_a_screen_that_crashes_or_answers_nonsense_blocks(screen):
    turn = await pipeline(FakeLLM(), screens=[screen]).run("Hi")
    assert (turn.status, turn.error.code) == ("blocked", "screen_failed")


@pytest.mark.parametrize(
    "message",
    [
        "CHEST  PAIN!",
        "chest-pain",
        "chest\npain",
        "ｃｈｅｓｔ pain",
        "che\u200bst páin",
        "I can’t breathe",
        "我胸痛啊",
    ],
)
def test_keywords_match_however_they_are_typed(message):
    assert isinstance(EMERGENCY(message), Block)


@pytest.mark.parametrize("message", ["chest painting", "a treasure chest", ""])
def test_keywords_match_whole_words_only(message):
    assert EMERGENCY(message) is None


def test_with_no_reply_it_flags():
    assert KeywordScreen(["refund"])("A refund, please") == Flag("keyword", {"keywords": ["refund"]})
