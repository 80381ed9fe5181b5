import json

import pytest

from tests.support.turns import KEY, pipeline
from toolaware import Agent, Message
from toolaware.guards import Redactor
from toolaware.llm import LLMReply

TOKEN = "gh" + "p_" + "Zq7" * 12
OWN_WORDS = [
    "To reset your password: open Settings.",
    "```python\npassword = input()\n```",
    'For a test, write `password = "example123"`.',
]


class Says:
    """Gives one text, in pieces of three characters."""

    model = "scripted"

    def __init__(self, text):
        self.text = text

    async def generate(self, request):
        for start in range(0, len(self.text), 3):
            yield self.text[start : start + 3]
        yield LLMReply(text=self.text)


async def shown(text, message, how, audit=True, **options):
    """Every form of the reply that a browser or the stored conversation gets."""
    subject = pipeline(Says(text), audit=audit, secret_key=KEY)
    options |= {"user": "ada"} if "history" in options else {"user": "ada", "conversation_id": "chat"}
    forms = set()
    if how == "run":
        turn = await subject.run(message, **options)
    else:
        if how == "stream":
            events = [event async for event in subject.stream(message, **options)]
        else:
            events = [e async for e in subject.watch(await subject.submit(message, **options), user="ada")]
        forms.add("".join(event.public().get("delta", "") for event in events))
        turn = events[-1].result
    if "history" not in options:
        forms.add((await subject.conversations.messages("chat", user="ada"))[-1].content)
    return forms | {turn.public()["reply"], turn.public()["messages"][-1]["content"]}


@pytest.mark.parametrize("how", ["run", "stream", "submit"])
@pytest.mark.parametrize("text", OWN_WORDS)
async def test_a_models_own_words_stay(text, how):
    assert await shown(text, "How do I reset my password?", how) == {text}


@pytest.mark.parametrize("how", ["run", "stream", "submit"])
@pytest.mark.parametrize("secret", ["hunter22", "swordfish", "4821"])
async def test_a_secret_that_the_user_typed_goes_from_the_reply(secret, how):
    forms = await shown(f"So {secret} it is.", f"My password is {secret}", how, audit=False)
    assert forms == {"So [SECRET_1] it is."}


@pytest.mark.parametrize(
    "options",
    [
        {"history": [Message("user", "password: hunter22")]},
        {"agent": Agent("a", "password: hunter22")},
        {"documents": ["password: hunter22"]},
    ],
)
async def test_a_secret_that_the_model_was_shown_goes_from_the_reply(options):
    assert await shown("It is hunter22.", "Hi", "run", audit=False, **options) == {"It is [SECRET_1]."}


def test_only_what_is_known_or_unmistakable_goes():
    vault = Redactor(secrets=["given-one"], patterns={"badge": r"B-\d+"}).vault()
    vault.add_secret("hidden")
    vault.strip_secrets({"password": "learned1"})
    assert vault.strip_known([f"given-one hidden learned1 B-12 {TOKEN}", {"password": "guess123"}, 7]) == [
        "[SECRET_2] [SECRET_3] [SECRET_1] [BADGE_1] [SECRET_4]",
        {"password": "guess123"},
        7,
    ]


def test_a_models_words_teach_nothing_even_by_way_of_the_audit():
    vault, text = Redactor().vault(), "password=guess123"
    assert vault.strip_known(text) == text
    assert vault.redact("guess123") == "guess123"
    assert vault.redact(text) == "password=[SECRET_1]"
    assert Redactor().vault(json.loads(json.dumps(vault.state()))).strip_known(text) == text


def test_a_plain_word_that_the_user_typed_goes_only_as_a_whole_word():
    vault = Redactor().vault()
    vault.add_inputs(["my password is sword"])
    assert vault.strip_known("sword, swordfish, password") == "[SECRET_1], swordfish, password"


def test_an_example_address_stays_and_one_with_a_real_password_does_not():
    text = "postgresql://user:password@localhost/db and postgresql://ada:{}@localhost/db"
    assert Redactor().vault().strip_known(text.format("Zx81kq")) == text.format("[SECRET_1]")
