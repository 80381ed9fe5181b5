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
    "Yes, that's correct|Yes, please proceed|That's right, go ahead|Yes, I confirm the details|Correct.",
    "Great, go ahead!|Everything looks good, please proceed with that. Thank you so much!|Yes, that's fine",
    "Yes, I'd like to proceed|Yes, the details are correct|yes, that works",
    "Ja, das stimmt|Ja, genau|Ja, bitte fahren Sie fort|Das ist richtig, mach weiter|Ich bestätige die Angaben",
    "Sí, es correcto|Así es, adelante|Sí, confirmo los datos|Perfecto, puede proceder",
    "Oui, c'est correct|C'est bien ça, allez-y|Oui, je confirme les informations|Parfait, vous pouvez continuer",
    "Sim, está correto|Isso mesmo, pode continuar|Sim, confirmo os dados",
    "はい、間違いありません|はい、その通りです|その内容で進めてください|はい、合っています",
    "是的，没错|信息无误，请继续|對，資料正確|我确认信息无误",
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
    # Pleasure or understanding alone, and assent with a condition, a question or an object of its own.
    "great|perfect, thanks|right|right?|correct?|that works|genau|perfecto|parfait|c'est bon|ótimo|很好|いいですね",
    "yes, cancel the other one|yes, proceed with the refund|yes, book it|go ahead if that's correct|is that correct",
    "that's not correct|that's right, but|yes, that's all|correct it|correct that|correct the details|please correct",
    "confirm the details|please confirm the details|no, that's correct|no, great|yes, I'd like to|I'd like to",
    "stimmt das|das stimmt nicht|ist das korrekt|no es correcto|si es correcto|si todo está bien, adelante",
    "ce n'est pas correct|não está correto|間違いありませんか|問題あります|不正确|正确吗|请确认信息无误",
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
