"""A typed answer to a request for approval, in English, German, Spanish, French, Portuguese, Japanese or Chinese.

The lists are model-written. They leave out what is said for both answers, such as "that's fine", "結構です",
"大丈夫", "いいよ", "好了", and "cancel it", which may be the very thing that waits for approval.
"""

import re
import unicodedata
from functools import cache
from typing import Literal, NamedTuple

MAX_CHARS = 200  # a longer message says more than yes or no


class _Language(NamedTuple):
    """Phrases, with commas between them."""

    yes: str
    no: str
    polite: str  # may stand beside an answer, and is none by itself
    # These count only where there is no other answer: "sí y" is "yes, and", and "don't stop" is not a no.
    sole_no: str
    sole_yes: str = ""


_ENGLISH = _Language(
    yes="yes, yeah, yea, yep, yup, ok, o.k., okay, okey, sure, sure thing, alright, all right, of course,"
    "absolutely, certainly, definitely, approve, approve it, approved, i approve, confirm, confirm it,"
    "confirmed, i confirm, agreed, i agree, go ahead, go for it, do it, do that, let's do it, please do,"
    "go ahead and do it, proceed, sounds good, that sounds good, looks good, that looks good",
    no="no, nope, nah, no way, not now, don't, do not, don't do it, don't do that, do not do it, never mind",
    polite="please, pls, plz, thanks, thank you, thanks a lot, thank you very much, many thanks, thx",
    sole_no="n, cancel, stop, abort, decline, declined, i decline, deny, reject, forget it",
    sole_yes="y",
)
_LANGUAGES = (
    _ENGLISH,
    _Language(
        yes="ja, jawohl, jep, klar, na klar, alles klar, gern, gerne, sehr gern, sehr gerne, natürlich,"
        "in ordnung, einverstanden, bestätigen, bestätige, bestätigt, ich bestätige, genehmigen, genehmigt,"
        "freigeben, zustimmen, ich stimme zu, mach das, mach es, mach's, machen sie das, tu es, tu das,"
        "leg los, los geht's, auf jeden fall",
        no="nein, nee, nö, lieber nicht, bitte nicht, jetzt nicht, auf keinen fall, lass es, lass das,"
        "mach das nicht, tu das nicht, vergiss es",
        polite="bitte, danke, danke schön, dankeschön, danke sehr, vielen dank",
        sole_no="abbrechen, ablehnen, abgelehnt, stopp",
    ),
    _Language(
        yes="sí, vale, claro, claro que sí, dale, adelante, de acuerdo, por supuesto, está bien, hazlo, hágalo,"
        "confirmo, confirmar, confirmado, lo confirmo, apruebo, lo apruebo, aprobar, aprobado, acepto,"
        "procede, proceda",
        no="no, mejor no, ahora no, claro que no, de ninguna manera, no lo hagas, no lo haga, déjalo, olvídalo",
        polite="por favor, porfa, gracias, muchas gracias",
        sole_no="cancelar, rechazar, rechazo",
    ),
    _Language(
        yes="oui, ouais, d'accord, d accord, je suis d'accord, bien sûr, entendu, volontiers, absolument,"
        "vas-y, allez-y, fais-le, faites-le, confirmer, je confirme, approuver, approuvé, j'approuve, valider,"
        "je valide, j'accepte, ça marche",
        no="non, pas maintenant, surtout pas, pas question, pas d'accord, ne le fais pas, ne le faites pas,"
        "laisse tomber, laissez tomber",
        polite="s'il vous plaît, s'il te plaît, svp, stp, merci, merci beaucoup, merci bien",
        sole_no="annuler, refuser, je refuse, arrête, arrêtez",
    ),
    _Language(
        yes="sim, claro, claro que sim, com certeza, de acordo, concordo, está bem, tá bom, pode, pode ser,"
        "pode fazer, pode seguir, pode prosseguir, prossiga, vá em frente, vai em frente, confirmo, confirmar,"
        "confirmado, aprovo, aprovar, aprovado, aceito",
        no="não, agora não, melhor não, claro que não, de jeito nenhum, não quero, não pode, não faça,"
        "não faça isso, deixa pra lá",
        polite="por favor, obrigado, obrigada, muito obrigado, muito obrigada, se faz favor, por gentileza",
        sole_no="cancelar, recusar, recuso, rejeitar, esquece",
    ),
    _Language(
        yes="はい, うん, ええ, オーケー, オッケー, okです, もちろん, もちろんです, どうぞ, 了解です, 了解しました,"
        "承認, 承認します, 承認する, 実行, 実行して, 進めて, やって, それでお願いします",
        no="いいえ, いや, ううん, だめ, ダメ, だめです, ダメです, やめて, やめます, やめておきます, しないで,"
        "実行しないで, 承認しません",
        polite="ください, 下さい, お願い, お願いします, おねがいします, お願いいたします, よろしくお願いします,"
        "ありがとう, ありがとうございます",
        sole_no="キャンセル, 中止, 拒否, 拒否します, 却下",
    ),
    _Language(
        yes="是, 是的, 好, 好的, 好啊, 好吧, 行, 可以, 可以的, 对, 對, 对的, 對的, 确认, 確認, 我确认, 我確認, 确定,"
        "確定, 同意, 我同意, 批准, 没问题, 沒問題, 当然, 當然, 执行, 執行, 执行吧, 執行吧, 继续, 繼續, 继续吧, 繼續吧",
        no="不, 不是, 不要, 不用, 不用了, 不了, 不行, 不好, 不可以, 不同意, 不确认, 不確認, 不批准, 不要执行,"
        "不要執行, 算了",
        polite="请, 請, 谢谢, 謝謝, 谢谢你, 謝謝你, 谢谢您, 謝謝您, 多谢, 多謝, 麻烦了, 麻煩了, 麻烦你了, 麻煩你了",
        sole_no="否, 取消, 拒绝, 拒絕, 停止",
    ),
)

_APOSTROPHES = re.compile("['’‘`´ʼ＇]")
# No other sign is passed over: a question mark or an emoji may change the meaning.
_PAUSES = re.compile(r"[-–—,.!¡;、。~〜\"“”„«»「」]")
_HAN_OR_KANA = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_ACCENTS = re.compile("[\u0300-\u036f]")  # Latin ones only: the marks that voice a kana make another word
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue"})

_Words = tuple[str, ...]


def approves(message: str) -> bool:
    """Whether this whole message says yes, and nothing else. "Yes, go ahead" does; "yes, but" and "ok?" do not."""
    words = _typed(message)
    is_laughter = len(words) > 1 and set(words) == {"ja"}  # in Spanish; and in German it is a brush-off
    return not is_laughter and _says("yes", words)


def declines(message: str) -> bool:
    """Whether this whole message says no, and nothing else. "No, thanks" does; "no, the other one" does not."""
    return _says("no", _typed(message))


def _typed(message: str) -> _Words:
    """A message's words. Only listed words lose their accents, so that Portuguese "já" is not German "ja"."""
    words = _words(message) if len(message.strip()) <= MAX_CHARS else ()
    return tuple(_spellings().get(word, word) for word in words)


def _says(answer: Literal["yes", "no"], words: _Words) -> bool:
    """Phrases mix with English only: 確認 is a yes in Chinese, but "確認お願いします" asks for a check."""
    for language in _LANGUAGES:
        both = _Language(*map(",".join, zip(language, _ENGLISH, strict=True)))
        phrases, sole = (both.yes, both.sole_yes) if answer == "yes" else (both.no, both.sole_no)
        if _is_row(words, _phrases(phrases), _phrases(sole), _phrases(both.polite)):
            return True
    return False


def _is_row(words: _Words, answers: set[_Words], sole: set[_Words], polite: set[_Words]) -> bool:
    """Whether the words are, apart from polite phrases, some of `answers` or just one of `sole`."""
    # By how many words are read: what they can have held so far.
    held: list[set[str]] = [{"nothing"}, *(set() for _ in words)]
    for start in range(len(words)):
        for end in range(start + 1, len(words) + 1) if held[start] else ():
            phrase = words[start:end]
            if phrase in polite:
                held[end] |= held[start]
            if phrase in answers and held[start] - {"sole"}:
                held[end].add("answers")
            if phrase in sole and "nothing" in held[start]:
                held[end].add("sole")
    return bool(held[-1] - {"nothing"})


@cache
def _phrases(listed: str) -> set[_Words]:
    return {tuple(map(_unaccented, _words(phrase))) for phrase in listed.split(",")}


@cache
def _spellings() -> dict[str, str]:
    """Each listed word, also with its umlauts spelled out, and the word without accents."""
    words = _words(",".join(listed for language in _LANGUAGES for listed in language))
    return {form: _unaccented(word) for word in words for form in (word, word.translate(_UMLAUTS))}


def _unaccented(word: str) -> str:
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word)))


def _words(text: str) -> _Words:
    """Without case, width and pauses. Chinese and Japanese have no spaces, so each of their characters is a word."""
    text = unicodedata.normalize("NFKC", _APOSTROPHES.sub("", text)).casefold()
    return tuple(_HAN_OR_KANA.sub(r" \g<0> ", _PAUSES.sub(" ", text)).split())
