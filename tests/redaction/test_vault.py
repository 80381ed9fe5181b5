import json
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, quote_plus

import pytest

from toolaware.guards.redactor import Redactor

PIECES = [
    *(
        "ada@example.com",
        "4111 1111 1111 1111",
        "+44 20 7946 0958",
        "415-555-0132",
        "536-90-4399",
        "10.0.0.1",
    ),
    *(
        "2001:db8::1",
        "DE89370400440532013000",
        "password=",
        "token: ",
        "Bearer ",
        "hunter2x",
        "ghp_" + "a1" * 18,
    ),
    *("x://a:b@", "phone ", "2027-01-04", "12", "555 0132", "word", '"', "'", "\\n", "\0", "\ud800"),
    *" " * 8,
    *"\n.,-:@()[]/",
]


@pytest.fixture
def vault():
    return Redactor().vault()


def test_a_value_keeps_its_placeholder(vault):
    assert vault.redact("a@example.com b@example.com") == "[EMAIL_1] [EMAIL_2]"
    assert vault.redact(["b@example.com"]) == ["[EMAIL_2]"]


def test_a_secret_known_by_its_name_goes_everywhere_in_every_spelling(vault):
    secret = 'pä"ss w/1'
    assert vault.strip_secrets([f"got {secret}", {"password": secret}])[0] == "got [SECRET_1]"
    for spelling in (json.dumps(secret)[1:-1], quote(secret), quote(secret, safe=""), quote_plus(secret)):
        assert vault.strip_secrets(f"<{spelling}>").startswith("<[SECRET_")
    assert Redactor().redact(f"got {secret}") == f"got {secret}"


@pytest.mark.parametrize(
    "source",
    [
        "password=abc123def456",
        {"Authorization": "Bearer abc123def456"},
        {"Authorization": "Token abc123def456"},
        {"cookie": "theme=dark; sid=abc123def456"},
    ],
)
def test_the_secret_inside_a_header_is_learned(vault, source):
    assert "abc123" not in vault.redact(["got abc123def456", source])[0]


def test_a_secret_found_in_escaped_text_is_learned_unescaped(vault):
    vault.redact(json.dumps({"password": 'ab"cd\\12é'}))
    assert vault.redact('got ab"cd\\12é') == "got [SECRET_1]"


def test_ordinary_words_and_short_values_are_not_learned(vault):
    vault.redact(["password: required", {"token": "not set", "secret": "a1", "pwd": "********"}])
    text = "required, not set, a1, ********"
    assert vault.redact(text) == text
    vault.add_secret("required")
    assert vault.redact("required") == "[SECRET_1]"


def test_thousands_of_secrets_with_one_prefix_are_all_found(vault):
    secrets = [f"shared-{number}" for number in range(3000)]
    result = vault.strip_secrets([" ".join(secrets) + " shared-x", [{"token": secret} for secret in secrets]])
    assert result[0].split() == [*(row["token"] for row in result[1]), "shared-x"]


def test_only_what_was_masked_is_restored(vault):
    hidden = vault.redact("password=hunter2x b@example.com")
    masked = vault.mask(f'{hidden} "Hi\\nada@example.com"')
    assert masked == 'password=[SECRET_1] [EMAIL_1] "Hi\\n[EMAIL_2]"'
    assert vault.restore({"[EMAIL_2]": ["[EMAIL_1] [SECRET_1]", 3]}) == {
        "ada@example.com": ["[EMAIL_1] [SECRET_1]", 3]
    }


def test_a_placeholder_from_an_earlier_turn_is_not_given_a_new_meaning(vault):
    assert vault.mask("[EMAIL_1] ada@example.com") == "[EMAIL_1] [EMAIL_2]"
    assert vault.restore("[EMAIL_1]") == "[EMAIL_1]"


def test_a_forged_placeholder_restores_to_nothing(vault):
    vault.mask("ada@example.com")
    forged = vault.defang({"[EMAIL_1]": ["[[EMAIL_1]] [a link]", 1]})
    assert vault.restore(forged) == {"(EMAIL_1)": ["[(EMAIL_1)] [a link]", 1]}


@pytest.mark.parametrize("size", range(1, 12))
def test_a_stream_cut_anywhere_gives_the_same_text(size):
    vault = Redactor(secrets=["abc-123-abc"]).vault()
    vault.mask("ada@example.com")
    vault.add_secret("x9y8z7")
    text, held, shown = "To [EMAIL_1] [sic]: abc-123-abc, abc-12 x9y8z7 [EM", "", ""
    for start in range(0, len(text), size):
        held += text[start : start + size]
        cut = len(held) - vault.unfinished(held)
        shown, held = shown + vault.restore(vault.strip_secrets(held[:cut])), held[cut:]
    assert held == "[EM"
    assert shown == "To ada@example.com [sic]: [SECRET_1], abc-12 [SECRET_2] "


def test_another_process_continues_from_the_state(vault):
    vault.mask("ada@example.com")
    vault.redact({"password": "hunter2x"})
    later = Redactor().vault(json.loads(json.dumps(vault.state())))
    assert later.redact("hunter2x b@example.com ada@example.com") == "[SECRET_1] [EMAIL_2] [EMAIL_1]"
    assert later.restore("[EMAIL_1] [SECRET_1]") == "ada@example.com [SECRET_1]"


def test_threads_never_share_a_placeholder(vault):
    texts = [f"u{number}@example.com token=t0ken-{number:03}" for number in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert vault.restore(list(pool.map(vault.mask, texts))) == texts


def test_for_any_text_redacting_twice_changes_nothing_and_masking_is_undone():
    rng, redactor = random.Random(1), Redactor()
    for _ in range(3000):
        text = "".join(rng.choices(PIECES, k=rng.randint(1, 8)))
        once = redactor.redact(text)
        assert redactor.redact(once) == once, text
        if "\\" not in text:  # an escaped secret is restored unescaped
            vault = redactor.vault()
            assert vault.restore(vault.mask(text)) == text
