"""The words that point to a secret or a phone number in languages other than English, in lower case."""

import re

CJK = r"\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
CJK_PUNCTUATION = r"\u3000-\u3004\u3008-\u3020\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"

PASSWORDS = (
    *("passwort", "kennwort", "geheimzahl", "zugangscode"),
    *("contraseña", "contrasena", "senha", "palavra-passe", "mot de passe", "mot_de_passe", "motdepasse"),
    *("parola d'ordine", "parola d'accesso", "clave de acceso", "clave secreta", "chave secreta"),
    *("api-schlüssel", "clave api", "clave de api", "chave api", "chave de api", "clé api", "clé d'api"),
    *("clé secrète", "chiave api", "chiave segreta", "пароль", "секретный ключ", "api-ключ", "ключ api"),
    *("密码", "密碼", "口令", "密钥", "秘钥", "密鑰", "パスワード", "暗証番号", "秘密鍵", "apiキー"),
    *("비밀번호", "비밀 번호", "패스워드", "비번", "api 키"),
)
# Like "token", these also name things that are no secret.
AMBIGUOUS = ("mdp", "токен", "令牌", "トークン", "토큰", "암호")
# These are a password in "mi clave es ...", and the key of a record as the name of a field.
SPOKEN_ONLY = ("clave", "password", "token")

# What may follow the word in a name: "senha_atual", "contraseña nueva".
QUALIFIER = (
    r"(?:nuev[ao]|nov[ao]|nouveau|actu[ae]l|atual|attuale|antig[au]a?|tempor\w{2,5}|provis\w{3,5}|"
    r"usu[aá]rio|utilisateur|admin|wifi|пользователя|администратора)"
)
# From the word to its value: "la contraseña del wifi es", "пароль от почты:", "密码是".
OWNER = r"(?: (?:für|von|vom|zum|del?|para|d[aoeu]|pour|per|di|dell[ao]|от|для|к) [^\n,.:=]{1,40}?)"
VERB = (
    r"(?:ist|lautet|war|es|era|será|est|était|c'est|é|è|e'|это|был|is|to)"
    r"(?: (?:jetzt|nun|ahora|maintenant|agora|ora|теперь))?"
)
PARTICLE = r"(?:[就也]?是|(?:[修更]?改|[设設][置定]?|重置)?[为為]|改成|[はがを]|[은는이가을를])"

# A password is said to be one of these, which is not saying it.
DESCRIPTION = re.compile(
    r"\w{2,}(?:lich|ig|bar|é|[ai]ble|bile|[áí]vel|[ae]nte|[aáoó]ri[ao]|aire|oire)"
    r"|(?:err|equivoc|expir|caduc|bloque|blocc|cambi|alter|modific|olvid|dimentic|sbagli|guard|salv|cifr|us"
    r"|envi|invi|gener|a[cg]?[tg]u?aliz|aggiorn|rechaz|demasi|complic)a[dt][oa]|scadut[ao]|richiest[ao]"
    r"|(?:(?:in)?v[aá]l|requer|venc|perd|esquec|restablec|redefin|exig)id[oa]"
    r"|(?:ab|an|zurück|ein)?ge\w+(?:t|en)|ver\w+(?:t|en)|(?:un)?(?:sicher|bekannt)|falsch|korrekt|geheim"
    r"|schwach|(?:in)?corr?ec?t+[aoe]?|(?:in)?s[ei][gc]ur[ao]|secret[ao]?|segret[ao]|(?:in)?valide|débil|debole"
    r"|faible|fuerte|simples?|semplice|difícil|difficile|facile|errónea|requis|mauvais|oublié|perdu|robuste"
)
CONJUNCTIONS = frozenset(("und", "aber", "y", "pero", "et", "mais", "e", "mas", "ma", "и", "en"))

PHONE_NAME = (
    r"tel[eé]f[oó]n\w{0,8}|t[eé]l[eé]phone|rufnummer|handy(?:nummer)?|mobil(?:nummer)?|m[oó]vil|celular"
    r"|cellulare|telem[oó]vel|portable|телефон\w{0,2}|мобильный"
    r"|(?:手机|手機|电话|電話|携帯|传真)(?:号码|號碼|番号|号|號)?|联系方式|連絡先"
    r"|(?:전화|휴대폰|핸드폰) ?(?:번호)?|연락처"
)
# As in English, a cue counts until the next number or the end of its clause, and starts with a literal.
PHONE_CUE = re.compile(
    r"(?:rufnummer|handynummer|handy:|mein handy|meine nummer|ruf\w{0,2} (?:sie )?(?:mich|uns)|erreichbar"
    r"|teléf|téléph|m[oó]vil|celular|telem[oó]vel|portable|ll[aá]m(?:ame|anos|ar|[ae] al)"
    r"|m(?<!\wm)(?:i|eu|on|io) n[uú]m[eé]ro(?! d)|appel(?<!\wappel)(?:le|ez|er)|lig(?<!\wlig)(?:ue|ar)\b"
    r"|chiam[ai]|телефон|тел(?<!\wтел)\b|моб(?<!\wмоб)|звони|мой номер(?! заказа))[^0-9,;{}\[]*$"
)
CJK_PHONE_CUE = re.compile(
    r"(?:手机|手機|电话|電話|致电|拨打|传真|携帯|联系方式|連絡先|전화|휴대폰|핸드폰|연락처)"
    r"[^0-9,;{}\[，。；、]{0,10}$"
)
OTHER_NUMBER = re.compile(
    r"(?:bestell|rechnung|serien|pedido|factur|fatura|commande|ordine|заказ|单号|單號|订单|序列|型号|注文|주문)"
    r"[^0-9,;]{0,8}$"
)
