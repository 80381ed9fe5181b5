import json

import pytest

from toolaware.guards.redactor import Redactor

BODY = "aB3dE5gH7j" * 4
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
PREFIXES = ["sk-", "sk-ant-api03-", "sk-proj-", "sk_live_", "ghp_", "github_pat_", "glpat-", "xoxb-", "AIza"]
PREFIXES += ["hf_", "npm_", "ya29.", "whsec_", "pypi-Ag", f"SG.{BODY}.", f"eyJ{BODY}.eyJ{BODY}."]


def strip(value):
    return Redactor().vault().strip_secrets(value)


@pytest.mark.parametrize("token", [*(prefix + BODY for prefix in PREFIXES), "AKIA" + "Q7" * 8])
@pytest.mark.parametrize("frame", ["{}", "Use {}.", "a\\n{}\\nb", "/x?q=a%20{}&b=1", "ключ「{}」"])
def test_vendor_tokens_go_wherever_they_stand(token, frame):
    assert strip(frame.format(token)) == frame.format("[SECRET_1]")


@pytest.mark.parametrize(
    "frame, secret",
    [
        ("password=§", "x"),
        ("DB_PASSWORD=§\nHOST=db", "p&ss;w,0rd!"),
        ('{"password": "§", "user": "ada"}', 'two \\"words\\"'),
        ('"{\\"password\\": \\"§\\", \\"n\\": 1}"', "two words"),
        ('{"password":§,"n":1}', "1234"),
        ("{'clientSecret': '§'}", "abc def"),
        ("Login(user='ada', api_key=b'§')", "abc"),
        ("connect(password=§, port=1)", "abc1"),
        ("/cb?access_token=§&page=2", "abc.1"),
        ("/blob?sv=1&sig=§&se=2", "abc%2B1"),
        ("Server=db;Pwd=§;Encrypt=yes", "abc1"),
        ("X-Api-Key: §\\nAccept: */*", "abc1"),
        ("Authorization: Bearer §", "abc"),
        ("sent Bearer §.", "abc123def"),
        ("sent Basic § twice", "YWRh" + "OnB3ZA=="),
        ("Cookie: §\nHost: x", "a=1; sid=2"),
        ("postgres://ada:§@db.example.com/x", "p@ss:1"),
        ("redis://:§@localhost:6379", "a/b#1"),
        ("My password is §, thanks", "hunter2"),
        ("my password is § and it works", "swordfish"),
        ("The password for the wifi is §.", "Tr0ub4dor&3"),
        ("Set my password to §", "hunter2!"),
        ("my API key is §", "abc123"),
        ("user[password]=§&a=1", "abc"),
        ("log in with password § please", "hunter2"),
        ("user ada and password `§`", "abc"),
        ("run --password § now", "abc"),
        ("<password>§</password>", "abc"),
        ('password: "§', "cut off"),
        ('{"api_keys": ["§", "§"]}', "abc"),
        ("https://hooks.slack.com/services/§", f"T1/B2/{BODY}"),
        ("a § b", f"{BEGIN}\nProc-Type: 4,ENCRYPTED\n\n{BODY}\nab==\n{END}"),
        ("a § (cut off)", f"{BEGIN}\r\n{BODY}\r\n{BODY}\r\nab"),
        ('"§"', f"{BEGIN}\\n{BODY}\\nab"),
    ],
)
def test_a_secret_goes_and_its_surroundings_stay(frame, secret):
    expected = frame.replace("§", "[SECRET_1]")
    assert strip(frame.replace("§", secret)) == strip(expected) == expected


@pytest.mark.parametrize(
    "name", ["password", "Authorization", "x-api-key", "clientSecret", "Set-Cookie", "token"]
)
def test_a_value_under_a_secret_name_goes_whatever_its_shape(name):
    assert strip({name: "a b"}) == {name: "[SECRET_1]"}
    assert strip({name: [1234, {"old": "x"}]}) == {name: ["[SECRET_1]", {"old": "[SECRET_2]"}]}
    assert strip([(name, "x"), {"name": name, "value": "x"}]) == [
        (name, "[SECRET_1]"),
        {"name": name, "value": "[SECRET_1]"},
    ]


@pytest.mark.parametrize(
    "value",
    [
        {"input_tokens": 123456, "max_tokens": 5, "token_count": 7, "tokens": ["a"], "author": "Ada"},
        {
            "next_page_token": BODY,
            "nextToken": BODY,
            "cursor": BODY,
            "idempotency_key": BODY,
            "sort_key": "a",
        },
        {"password": None, "has_password": True, "secret": False, "token": "", "key": "PROJ-12"},
        {
            "properties": {"password": {"type": "string", "description": "Yours"}},
            "required": ["password", "a"],
        },
        "The password is required. My password is wrong, and the token is expired.",
        "Reset your password to continue; the secret is out. Basic information, bearer securities.",
        "login(password: string, user: string) on the first pass: done",
        "As in (Bearer <token>), password 2 of 3. [SECRET_1]: done",
        "https://example.com:8080/a@b and task-management-for-everyone-2027, sk-learn-is-a-library-name",
    ],
)
def test_what_only_resembles_a_secret_stays(value):
    for form in (value, json.dumps(value), repr(value)):
        assert strip(form) == form
