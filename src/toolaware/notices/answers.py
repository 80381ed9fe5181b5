"""A typed answer to a request for approval, in English, German, Spanish, French, Portuguese, Japanese or Chinese.

The lists are model-written. They leave out what is said for both answers, such as "that's fine", "結構です",
"大丈夫", "いいよ", "好了", and "cancel it", which may be the very thing that waits for approval. No phrase
names an action or an object, as "book it" or "the refund" does, since that may not be what was asked about.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

MAX_CHARS = 200  # a longer message says more than yes or no


class _Language(NamedTuple):
    """Phrases, with commas between them. "(a|b)" stands for either word, and "(a|)" for one that may be missing."""

    yes: str
    no: str
    polite: str  # may stand beside an answer, and is none by itself
    pleased: (
        str  # may stand beside a yes, and is none by itself: "great" may only mean that it was understood
    )
    # These count only where there is no other answer: "sí y" is "yes, and", and "don't stop" is not a no.
    sole_no: str
    sole_yes: str = ""


_ENGLISH = _Language(
    yes="yes, yeah, yea, yep, yup, ok, o.k., okay, okey, sure, sure thing, alright, all right, of course,"
    "absolutely, certainly, definitely, approve, approve it, approved, i approve, confirm, confirm it,"
    "confirmed, i confirm, agreed, i agree, go ahead, go for it, do it, do that, let's do it, please do,"
    "go ahead and do it, proceed, sounds good, that sounds good, looks good, that looks good,"
    "(that's|that is|this is|it's|it is|everything is|everything's|it's all|that's all|all|) correct,"
    "(that's|that is|this is|everything is|that's exactly|that is exactly) right,"
    "(the|those|these|all|all the|all of the) details (are|look) (all|) (correct|right|good),"
    "(the|that|this|all the) information (is|looks) (correct|right|good),"
    "(that|this|it|everything|that all|it all|all|) (looks|sounds) (good|right|correct|great|perfect) (to me|),"
    "(i|i can|i hereby) confirm (it|that|this|everything|the details|these details|those details|all the details|),"
    "i approve (it|that|this), i accept, i consent, i authorize (it|that|this), i authorise (it|that|this),"
    "(you can|you may|let's|go ahead and|feel free to|) (proceed|go ahead) (with it|with that|with this|as planned|),"
    "(i'd like|i would like|i want|i wish|i'm ready|i am ready|i'm happy|i am happy) to (proceed|go ahead)"
    "(with it|with that|with this|), (i'd like|i would like|i want) you to (proceed|go ahead|do it|do that),"
    "(go ahead and|let's|you can) do (it|that|this), do so, go right ahead, by all means, affirmative,"
    "that works for me, works for me, you have my (approval|permission), i'm sure, i am sure",
    no="no, nope, nah, no way, not now, don't, do not, don't do it, don't do that, do not do it, never mind",
    polite="please, pls, plz, thanks, thank you, thanks a lot, thank you very much, many thanks, thx,"
    "(thanks|thank you) (so much|very much|) (for your help|for the help|), kindly, i appreciate (it|your help)",
    pleased="great, perfect, good, very good, excellent, wonderful, exactly, indeed, that's (fine|great|perfect),"
    "that works, (that'd|that would) be (great|perfect), all good",
    sole_no="n, cancel, stop, abort, decline, declined, i decline, deny, reject, forget it",
    sole_yes="y",
)
_LANGUAGES = (
    _ENGLISH,
    _Language(
        yes="ja, jawohl, jep, klar, na klar, alles klar, gern, gerne, sehr gern, sehr gerne, natürlich,"
        "in ordnung, einverstanden, bestätigen, bestätige, bestätigt, ich bestätige, genehmigen, genehmigt,"
        "freigeben, zustimmen, ich stimme zu, mach das, mach es, mach's, machen sie das, tu es, tu das,"
        "leg los, los geht's, auf jeden fall, (das|alles|) stimmt (so|), das stimmt alles,"
        "(das ist|es ist|) (alles|) korrekt, (das ist|ist|alles|das ist alles) richtig, (das|) passt so, das passt,"
        "die (angaben|daten|details) (stimmen|sind korrekt|sind richtig), ich bin einverstanden,"
        "ich bestätige (das|es|die angaben|die daten|die details), (fahren sie|fahr|fahre) (bitte|) fort, fortfahren,"
        "(mach|machen sie) (bitte|) weiter, (mach|machen sie) (das|es) (bitte|) so, (sie können|du kannst) fortfahren,"
        "(das|) klingt gut, (das|) sieht gut aus, selbstverständlich",
        no="nein, nee, nö, lieber nicht, bitte nicht, jetzt nicht, auf keinen fall, lass es, lass das,"
        "mach das nicht, tu das nicht, vergiss es",
        polite="bitte, danke, danke schön, dankeschön, danke sehr, vielen dank",
        pleased="genau, richtig, passt, gut, sehr gut, super, prima, perfekt",
        sole_no="abbrechen, ablehnen, abgelehnt, stopp",
    ),
    _Language(
        yes="sí, vale, claro, claro que sí, dale, adelante, de acuerdo, por supuesto, está bien, hazlo, hágalo,"
        "confirmo, confirmar, confirmado, lo confirmo, apruebo, lo apruebo, aprobar, aprobado, acepto,"
        "procede, proceda, (eso es|es|está|todo|todo es|todo está|está todo|) correcto, así es, todo está bien,"
        "los (datos|detalles) (son correctos|están bien), confirmo (los datos|los detalles|todo), estoy de acuerdo,"
        "(puede|puedes|quiero|deseo) (proceder|continuar|seguir adelante), (sigue|siga) adelante, continúa, continúe,"
        "me parece bien, lo autorizo",
        no="no, mejor no, ahora no, claro que no, de ninguna manera, no lo hagas, no lo haga, déjalo, olvídalo",
        polite="por favor, porfa, gracias, muchas gracias",
        pleased="perfecto, genial, exacto, exactamente, eso es, muy bien, estupendo",
        sole_no="cancelar, rechazar, rechazo",
    ),
    _Language(
        yes="oui, ouais, d'accord, d accord, je suis d'accord, bien sûr, entendu, volontiers, absolument,"
        "vas-y, allez-y, fais-le, faites-le, confirmer, je confirme, approuver, approuvé, j'approuve, valider,"
        "je valide, j'accepte, ça marche, (c'est|tout est) (correct|exact), c'est (bien|) (ça|cela), tout à fait,"
        "(les|ces) (informations sont correctes|informations sont exactes|détails sont corrects),"
        "je confirme (les|ces) (informations|détails), (vous pouvez|tu peux) (continuer|procéder|y aller),"
        "continuez, procédez, allons-y, (ça|cela) me (va|convient)",
        no="non, pas maintenant, surtout pas, pas question, pas d'accord, ne le fais pas, ne le faites pas,"
        "laisse tomber, laissez tomber",
        polite="s'il vous plaît, s'il te plaît, svp, stp, merci, merci beaucoup, merci bien",
        pleased="parfait, c'est parfait, c'est bon, très bien, super, exactement, exact",
        sole_no="annuler, refuser, je refuse, arrête, arrêtez",
    ),
    _Language(
        yes="sim, claro, claro que sim, com certeza, de acordo, concordo, está bem, tá bom, pode, pode ser,"
        "pode fazer, pode seguir, pode prosseguir, prossiga, vá em frente, vai em frente, confirmo, confirmar,"
        "confirmado, aprovo, aprovar, aprovado, aceito, (isso está|está|tudo|está tudo|tudo está|) (correto|correcto),"
        "(isso está|está|está tudo) certo, (é|) isso mesmo, os (dados|detalhes) estão (corretos|certos),"
        "(eu|) confirmo (os dados|os detalhes|tudo|), estou de acordo, (eu|) autorizo,"
        "(pode|quero) (continuar|avançar|prosseguir|seguir em frente), siga em frente",
        no="não, agora não, melhor não, claro que não, de jeito nenhum, não quero, não pode, não faça,"
        "não faça isso, deixa pra lá",
        polite="por favor, obrigado, obrigada, muito obrigado, muito obrigada, se faz favor, por gentileza",
        pleased="perfeito, ótimo, exato, exatamente, certo, tudo certo, isso, é isso, muito bem",
        sole_no="cancelar, recusar, recuso, rejeitar, esquece",
    ),
    _Language(
        yes="はい, うん, ええ, オーケー, オッケー, okです, もちろん, もちろんです, どうぞ, 了解です, 了解しました,"
        "承認, 承認します, 承認する, 実行, 実行して, 進めて, やって, それでお願いします, そうです,"
        "その(通り|とおり)です, (それで|これで|その内容で|この内容で|そのまま)進めて,"
        "(それで|これで|その内容で|この内容で|)(間違い|問題)(ありません|ないです|ございません),"
        "(それで|これで|その内容で|この内容で|)(合って|あって)(います|ます),"
        "(これで|その内容で|この内容で)お願いします, 正しいです, 同意します, 承知しました, 続けて",
        no="いいえ, いや, ううん, だめ, ダメ, だめです, ダメです, やめて, やめます, やめておきます, しないで,"
        "実行しないで, 承認しません",
        polite="ください, 下さい, お願い, お願いします, おねがいします, お願いいたします, よろしくお願いします,"
        "ありがとう, ありがとうございます",
        pleased="完璧です, いいですね",
        sole_no="キャンセル, 中止, 拒否, 拒否します, 却下",
    ),
    _Language(
        yes="是, 是的, 好, 好的, 好啊, 好吧, 行, 可以, 可以的, 对, 對, 对的, 對的, 确认, 確認, 我确认, 我確認, 确定,"
        "確定, 同意, 我同意, 批准, 没问题, 沒問題, 当然, 當然, 执行, 執行, 执行吧, 執行吧, 继续, 繼續, 继续吧, 繼續吧,"
        "没错, 沒錯, (信息|内容|都|完全|)(正确|无误), (資訊|資料|內容|都|完全|)(正確|無誤), 没有问题, 沒有問題,"
        "就这样(办|做)(吧|), 就這樣(辦|做)(吧|), (我|)确认(以上|这些|)信息无误, (我|)確認(以上|這些|)資訊無誤",
        no="不, 不是, 不要, 不用, 不用了, 不了, 不行, 不好, 不可以, 不同意, 不确认, 不確認, 不批准, 不要执行,"
        "不要執行, 算了",
        polite="请, 請, 谢谢, 謝謝, 谢谢你, 謝謝你, 谢谢您, 謝謝您, 多谢, 多謝, 麻烦了, 麻煩了, 麻烦你了, 麻煩你了",
        pleased="很好, 太好了, 完美",
        sole_no="否, 取消, 拒绝, 拒絕, 停止",
    ),
)

_APOSTROPHES = re.compile("['’‘`´ʼ＇]")
# No other sign is passed over: a question mark or an emoji may change the meaning.
_PAUSES = re.compile(r"[-–—,.!¡;、。~〜\"“”„«»「」]")
_HAN_OR_KANA = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_ACCENTS = re.compile("[\u0300-\u036f]")  # Latin ones only: the marks that voice a kana make another word
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue"})
# Each is made of listed phrases, and with no pause between them says something else.
_LOOKALIKES = re.compile(
    r"\b(please|pls|plz|kindly)\s+correct\b|\bcorrect\s+(please|pls|plz|it|that|this|the|all|everything)\b"
    r"|\bsi\s+(es|est[aá]|eso|as[ií]|todo|los|puedes?|procede)\b"  # "if it is"
    r"|[请請](确认|確認)\w"  # "please check that"
)

_Words = tuple[str, ...]


def approves(message: str) -> bool:
    """Whether this whole message says yes, and nothing else. "Yes, go ahead" does; "yes, but" and "ok?" do not."""
    words = _typed(message)
    if len(words) > 1 and set(words) == {"ja"}:  # laughter in Spanish, and in German a brush-off
        return False
    return _says("yes", words) and not _LOOKALIKES.search(_folded(message))


def declines(message: str) -> bool:
    """Whether this whole message says no, and nothing else. "No, thanks" does; "no, the other one" does not."""
    return _says("no", _typed(message))


def _typed(message: str) -> _Words:
    """A message's words. Only listed words lose their accents, so that Portuguese "já" is not German "ja"."""
    words = _words(message) if len(message.strip()) <= MAX_CHARS else ()
    return tuple(map(_spellings().get, words, words))


def _says(answer: Literal["yes", "no"], words: _Words) -> bool:
    if not _vocabulary().issuperset(words):  # most messages, and every turn asks about all earlier ones
        return False
    return any(_is_row(words, *phrases) for phrases in _ways_to_say(answer))


@cache
def _vocabulary() -> frozenset[str]:
    return frozenset(_spellings().values())


@cache
def _ways_to_say(answer: Literal["yes", "no"]) -> list[tuple[set[_Words], set[_Words], set[_Words]]]:
    """Phrases mix with English only: 確認 is a yes in Chinese, but "確認お願いします" asks for a check."""

    def mixed(language: _Language, *lists: str) -> set[_Words]:
        return {
            phrase
            for each in (language, _ENGLISH)
            for name in lists
            for phrase in _phrases(getattr(each, name))
        }

    beside = ["polite", "pleased"] if answer == "yes" else ["polite"]
    return [(mixed(each, answer), mixed(each, f"sole_{answer}"), mixed(each, *beside)) for each in _LANGUAGES]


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
    return {tuple(map(_unaccented, _words(phrase))) for phrase in _spelt_out(listed)}


def _spelt_out(listed: str) -> Iterator[str]:
    """Each phrase, once for each way to choose within its brackets."""
    for phrase in listed.split(","):
        choices = (piece.split("|") for piece in re.split("[()]", phrase))
        yield from map(" ".join, product(*choices))


@cache
def _spellings() -> dict[str, str]:
    """Each listed word, also with its umlauts spelled out, and the word without accents."""
    words = _words(" ".join(_spelt_out(",".join(listed for language in _LANGUAGES for listed in language))))
    return {form: _unaccented(word) for word in words for form in (word, word.translate(_UMLAUTS))}


def _unaccented(word: str) -> str:
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word)))


def _words(text: str) -> _Words:
    """Without case, width and pauses. Chinese and Japanese have no spaces, so each of their characters is a word."""
    return tuple(_HAN_OR_KANA.sub(r" \g<0> ", _PAUSES.sub(" ", _folded(text))).split())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", _APOSTROPHES.sub("", text)).casefold()
