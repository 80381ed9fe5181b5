"""What a typed answer to a request for approval means."""

import unicodedata

import pytest

from toolaware.notices.answers import approves, declines


def each(*rows):
    return [message for row in rows for message in row.split("|")]


YES = each(
    "yes|y|yes please|approve|approved|confirm|confirmed|ok|okay|go ahead",
    "Yes, go ahead|sure|Do it!|O.K.|ok ok|Yes — please do.|ok, thanks|y, please|“yes”|  Yes,\n please!! |ＯＫ！",
    "ja|ja bitte|Bestätigen|bestaetigen|bestatigen|Ja, mach’s|ok, danke",
    "sí|si|SÍ, adelante|¡Claro que sí!|vale, gracias|si si|hagalo por favor",
    "oui|D'accord|daccord|Oui, vas-y !|bien sur|oui s’il vous plait|oui merci",
    "sim|Sim, pode fazer|pode sim|ta bom|claro, obrigada",
    "はい|はい、お願いします|はいお願いします。|実行してください|OKです|ｵｯｹｰ|「はい」",
    "确认|確認|好的，确认|好的好的|可以，谢谢！|请继续|ok好的",
)
NO = each(
    "no|n|No, thanks.|nope|please don’t|Cancel|no, never mind|STOP!",
    "Nein danke|lieber nicht|noe|No, gracias|claro que no|non merci|pas d'accord|Não, obrigado|nao",
    "いいえ|ううん|やめてください|ﾀﾞﾒです|不|不用了，谢谢|不可以|取消",
)
NEITHER = each(
    "| |...|👍|yes 🙄|yes but|ok no|no ok|yes, the other one|no, the other one|yeah right|not sure|yesterday|okok",
    "ok?|ok？|¿sí|yes?!|no?|好吗|是不是|好不好|可以吗|はい？|はいですか",
    "thanks|please|thank you, please|bitte|danke|merci|por favor|obrigado|お願いします|ください|谢谢|请",
    "ja aber|ja nein|sí, pero no|si puedes|oui mais|sim, mas|pode não|はい、でも|好的，但是|对不起|请勿执行",
    # Words of one language that are something else in another.
    "já|ja ja|jajaja|sí y|y si|ok y|確認お願いします|確認ください|了解",
    # Words that are said for both answers, and refusals of a refusal.
    "that's fine|結構です|大丈夫です|いいです|好了|cancel it|don't stop|do not cancel|no cancelar|不要取消",
    "とうそ|yes\u200b|ye s",
)


@pytest.mark.parametrize(("messages", "meaning"), [(YES, "yes"), (NO, "no"), (NEITHER, "neither")])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_message_means_what_it_says(messages, meaning, form):
    expected = (meaning == "yes", meaning == "no")
    typed = (unicodedata.normalize(form, message) for message in messages)
    assert [message for message in typed if (approves(message), declines(message)) != expected] == []


@pytest.mark.parametrize("word", ["but", "later", "not", "2", "?", "aber", "pero", "でも", "吗"])
def test_a_further_word_on_either_side_undoes_any_answer(word):
    messages = [text for answer in YES + NO for text in (f"{answer} {word}", f"{word} {answer}")]
    assert [message for message in messages if approves(message) or declines(message)] == []


def test_a_yes_beside_a_no_approves_nothing():
    messages = [text for yes in YES for no in NO for text in (f"{yes}, {no}", f"{no}, {yes}")]
    assert [message for message in messages if approves(message)] == []


def test_a_long_message_is_no_answer():
    assert not approves("yes " * 100_000)
    assert not declines("no " * 100_000)
