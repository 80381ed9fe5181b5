import json

import pytest

from toolaware.guards import Redactor

redact = Redactor().redact


@pytest.mark.parametrize(
    "text",
    [
        "To reset your password: open Settings.",
        "Forgot your password: tap Help, then Reset.",
        "To change your password: https://example.com/reset",
        "Your password: 1. Open Settings",
        "**Password:** at least 8 characters",
        "Password: 8 characters or more",
        "New password: Settings > Security",
        "API key: generate a new one in the console",
        "My password is broken",
        "password = input()",
        'password = getpass.getpass("Password: ")',
        'api_key = os.environ["API_KEY"]',
        "token = await fetch_token(user)",
        "const secret = process.env.SECRET;",
        "self.password = new_password",
        "connect(user=user, password=password)",
        "password = hash(salt, raw)",
        "password: Optional[str] = None",
        "password: SecretStr = Field()",
        "if password == confirmation:",
        "if not password: return None",
        "PASSWORD=$DB_PASSWORD TOKEN=$(cat file) SECRET=${SECRET}",
        "password: ${{ secrets.DB }}",
        'f"Authorization: Bearer {token}"',
        "postgres://app:${DB_PASSWORD}@db/shop",
        "token = tokens[0]",
        "auth = (user, password)",
        "Your password: don't share it.",
        "api_key=YOUR_API_KEY",
        "Mein Passwort ist abgelaufen.",
        "Passwort: Bitte neu eingeben",
        "Mi contraseña es incorrecta.",
        "Para cambiar tu contraseña: abre Ajustes.",
        "La clave es practicar.",
        "Mon mot de passe est trop court.",
        "Minha senha é inválida",
        "La password è scaduta.",
        "Пароль: неверный",
        "忘记密码：请打开设置。密码是8位数字。密码长度：12",
        "Password：请打开设置",
        "パスワードは8文字以上です。",
        "비밀번호는 8자 이상입니다.",
        '{"clave": "A-1234", "senha_expirada": "2027-01-04", "トークン": "USDC"}',
        "手机订单号：13800138000",
        "我的手机坏了，编号13800138000",
        "Mi número de pedido es 612345678",
    ],
)
def test_prose_and_code_are_not_values(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "frame, secret",
    [
        ("password: §", "swordfish"),
        ("password: § and user: ada", "swordfish"),
        ("user: ada password: § host: db", "open"),
        ("Password: § is what I use", "swordfish"),
        ("To reset your password: § is the old one", "hunter22"),
        ("**Password:** §", "hunter22"),
        ("password = §\nhost = db", "swordfish"),
        ("POSTGRES_PASSWORD=§", "password"),
        ("CLIENT_SECRET=§", "super_secret"),
        ("password=§", "Ab(9x!k"),
        ("password=§", "john.smith"),
        ("mi contraseña es §", "pezespada"),
        ("мой пароль §", "qwerty"),
        ("clé API : §", "abc123"),
        ("API 키: §", "abc123"),
        ("password=§", "$ecret99"),
        ("token=USDC&password=§", "abc"),
    ],
)
def test_a_value_that_resembles_prose_or_code_goes(frame, secret):
    assert redact(frame.replace("§", secret)) == frame.replace("§", "[SECRET_1]")


@pytest.mark.parametrize("secret", ["hunter22", "swordfish", "Tr0ub4dor&3", "482193"])
@pytest.mark.parametrize(
    "frame",
    [
        *("Mein Passwort ist §.", "Das Kennwort für das WLAN lautet §", "Passwort ist „§“"),
        *("mi contraseña es §", "La contraseña del wifi es § y no funciona", "CONTRASEÑA: §"),
        *(
            "Mon mot de passe est §, merci",
            "Mot de passe : §",
            "mot de passe : « § »",
        ),
        *("Minha senha é §", "senha=§", "La mia password è §", "Мой пароль — §", "Пароль от почты: §"),
        *("密码：§", "我的密码是§，请登录", "把密碼改為§吧", "password：§，谢谢", "İİ 密码 = §"),
        *("パスワードは§です", "パスワード：「§」", "비밀번호는 §입니다", "비밀번호: §"),
    ],
)
def test_a_secret_is_cued_in_other_languages(frame, secret):
    assert redact(frame.replace("§", secret)) == frame.replace("§", "[SECRET_1]")


@pytest.mark.parametrize("frame", ["密码§", "пароль §", "mit Kennwort § anmelden", "mi clave es §"])
def test_a_weaker_cue_takes_a_value_that_is_no_word(frame):
    assert redact(frame.replace("§", "hunter22")) == frame.replace("§", "[SECRET_1]")


@pytest.mark.parametrize(
    "names, value, placeholder",
    [
        (
            "Kennwort nueva_contraseña mot_de_passe motDePasse senha_atual Пароль 密码 用户密码 パスワード 비밀번호",
            "swordfish",
            "[SECRET_1]",
        ),
        (
            "Telefonnummer Rufnummer teléfono móvil téléphone telefone cellulare Телефон 手机号 電話番号 전화번호",
            "13800138000",
            "[PHONE_1]",
        ),
    ],
)
def test_field_names_of_other_languages_count(names, value, placeholder):
    for name in names.split():
        assert redact({name: value}) == {name: placeholder}
        for escaped in (True, False):
            assert json.loads(redact(json.dumps({name: value}, ensure_ascii=escaped))) == {name: placeholder}


@pytest.mark.parametrize(
    "frame",
    [
        *(
            "手机号：§",
            "我的电话是§。",
            "電話番号は§です",
            "전화번호는 §입니다",
            "Мой телефон §",
            "Позвоните по номеру §",
        ),
        *("Meine Handynummer ist §", "Ruf mich unter § an", "Llámame al §", "Mi móvil es §"),
        *("Appelez-moi au §", "Meu celular é §", "Chiamami al §", "Il mio numero è §"),
    ],
)
def test_a_phone_number_is_cued_in_other_languages(frame):
    assert redact(frame.replace("§", "13800138000")) == frame.replace("§", "[PHONE_1]")
