"""The shipped catalogues, and a host's own words."""

import re
from importlib.resources import files

import polib
import pytest

from tests.support.turns import pipeline, scripted
from toolaware import ConfigError, User, tool

LANGUAGES = ["de", "en", "es", "fr", "ja", "pt", "zh"]
FOLDER = files("toolaware") / "notices" / "locales"
PO = 'msgid "refusal.empty_message"\nmsgstr "Säg något."\n'


def catalogue(language):
    return {entry.msgid: entry.msgstr for entry in polib.pofile(str(FOLDER / f"{language}.po"))}


async def refusal(locale, /, **keywords):
    return (await pipeline(scripted(), **keywords).run(" ", user=User("ada", locale=locale))).reply


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_catalogue_has_every_key_with_the_same_names_and_says_who_wrote_it(language):
    def names(texts):
        return {key: sorted(re.findall(r"\{.*?\}", text)) for key, text in texts.items() if text}

    assert names(catalogue(language)) == names(catalogue("en"))
    assert "Written by a language model" in (FOLDER / f"{language}.po").read_text("utf-8")


@pytest.mark.parametrize("language", LANGUAGES)
async def test_a_request_is_in_the_users_language_and_the_words_that_it_quotes_answer_it(language):
    sent, texts = [], catalogue(language)

    @tool(title="Post")
    def send(urgent: bool) -> None:
        sent.append(urgent)

    app = pipeline(scripted(("send", {"urgent": True})), [send], {"confirm": ["send"]})
    user = User("ada", locale=language)
    yes, no = re.findall(r'["„«“「]\s?(\w+)\s?["“»”」]', texts["approval.how"])
    asked = await app.run("Send", user=user, conversation_id="c")
    assert asked.reply.startswith(texts["approval.lead"]) and asked.reply.endswith(texts["approval.how"])
    assert f"Urgent: {texts['value.true']}" in asked.reply
    assert ((await app.run(yes, user=user, conversation_id="c")).status, sent) == ("completed", [True])

    asked = await app.run("Send", user=user)
    await app.run(no, user=user, history=asked.messages)
    declined = await app.poll(asked.correlation_id, user=user)
    assert texts["step.declined"].format(tool="**Post**") in declined.reply and sent == [True]


@pytest.mark.parametrize(
    ("locale", "default", "language"),
    [
        ("pt_BR.UTF-8", "en", "pt"),
        ("ZH-Hans-CN", "en", "zh"),
        ("sv", "fr", "fr"),
        (None, "ja", "ja"),
        ("sv", "fi", "en"),
    ],
)
async def test_a_locale_falls_back_to_its_language_then_the_default_then_english(locale, default, language):
    assert await refusal(locale, locale=default) == catalogue(language)["refusal.empty_message"]


async def test_one_message_is_replaced_for_all_or_for_a_locale_which_wins():
    key = "refusal.empty_message"
    notices = {key: "Say something.", "de": {key: "Sag was."}, "de-CH": {key: "Säg öppis."}}
    said = [await refusal(locale, notices=notices) for locale in ("fr", "de-AT", "de_CH")]
    assert said == ["Say something.", "Sag was.", "Säg öppis."]
    assert await refusal("fr", notices={"de": {key: "Sag was."}}) == catalogue("fr")[key]


@pytest.mark.parametrize(
    "content",
    [
        PO.encode(),
        PO.replace("\n", "\r\n").encode("utf-8-sig"),
        PO.replace("\n", "\r").encode(),
        PO.rstrip().encode(),
    ],
)
async def test_a_folder_adds_a_language(content, tmp_path):
    (tmp_path / "sv.po").write_bytes(content)
    assert await refusal("sv-SE", notices=tmp_path) == "Säg något."


@pytest.mark.parametrize(
    ("notices", "remedy"),
    [
        ({"aproval.lead": "x"}, "Did you mean 'approval.lead'"),
        ({"de": {"step.timeout": "{name}"}}, "may use .'tool'."),
        ({"approval.lead": 1}, "Pass text"),
        ("no-such-folder", "LOCALE.po"),
    ],
)
def test_a_wrong_override_is_refused_at_the_start(notices, remedy):
    with pytest.raises(ConfigError, match=remedy):
        pipeline(scripted(), notices=notices)


@pytest.mark.parametrize("content", [PO.encode("utf-16"), PO.encode("cp1252"), b"not a catalogue", b""])
def test_a_file_that_cannot_be_read_is_named(content, tmp_path):
    (tmp_path / "sv.po").write_bytes(content)
    with pytest.raises(ConfigError, match=r"sv\.po.*UTF-8"):
        pipeline(scripted(), notices=tmp_path)
