import copy
import json
import subprocess
import sys
from datetime import date

import pytest

from toolaware.errors import ConfigError, ModelError
from toolaware.guards.redactor import Redactor
from toolaware.redaction import Span


def test_a_nested_value_is_copied_with_keys_tuples_numbers_and_exceptions_redacted():
    value = {"ada@example.com": [("x", 4111111111111111), {"n": 3, "day": date(2027, 1, 4), "ok": None}]}
    before = copy.deepcopy(value)
    assert Redactor().redact(value) == {
        "[EMAIL_1]": [("x", "[CARD_1]"), {"n": 3, "day": date(2027, 1, 4), "ok": None}]
    }
    assert value == before
    assert Redactor().redact([ValueError("no ada@example.com"), OSError("gone"), b"pwd=abc"]) == [
        "no [EMAIL_1]",
        "gone",
        "pwd=[SECRET_1]",
    ]


def test_depth_cycles_and_huge_integers_do_no_harm():
    value = "ada@example.com"
    for _ in range(10_000):
        value = {"a": [value]}
    result = Redactor().redact(value)
    for _ in range(10_000):
        result = result["a"][0]
    assert result == "[EMAIL_1]"
    loop = ["ada@example.com", 10**5000]
    loop.append(loop)
    result = Redactor().redact(loop)
    assert result[:2] == ["[EMAIL_1]", "<int>"]
    assert result[2] is result


def test_lone_surrogates_and_nul_keep_their_places():
    redactor = Redactor(secrets=["abc\ud800def"])
    assert redactor.redact("\ud800İ\0ada@example.com\0 abc\ud800def") == "\ud800İ\0[EMAIL_1]\0 [SECRET_1]"


def test_find_gives_places_in_order():
    spans = Redactor().find("10.0.0.1 and ada@example.com")
    assert [span[:3] for span in spans] == [(0, 8, "IP"), (13, 28, "EMAIL")]


def test_overlapping_matches_leave_no_fragment():
    redactor = Redactor(secrets=["abcdefgh", "efghijkl"], patterns={"ticket": r"T-\d+ ada"})
    assert redactor.redact("<abcdefghijkl> <T-12 ada@example.com>") == "<[SECRET_1]> <[TICKET_1]>"


def test_patterns_count_as_secrets_and_leave_placeholders_alone():
    vault = Redactor(secrets=["SECRET"], patterns={"staff id": r"\d+"}).vault()
    once = vault.strip_secrets("SECRET 12 ada@example.com")
    assert once == vault.strip_secrets(once) == "[SECRET_1] [STAFF_ID_1] ada@example.com"


@pytest.mark.parametrize(
    "options",
    [
        {"secrets": [""]},
        {"secrets": [None]},
        {"secrets": "one text"},
        {"patterns": {"x": "("}},
        {"patterns": {"x": "a*"}},
        {"patterns": {"x": b"a"}},
        {"patterns": ["a"]},
        {"detectors": ["ner"]},
        {"detectors": len},
    ],
)
def test_a_wrong_set_up_is_refused(options):
    with pytest.raises(ConfigError, match="Redactor"):
        Redactor(**options)


def test_detectors_find_personal_data_and_not_secrets():
    def names(text):
        return [(text.index("Ada"), text.index("Ada") + 3, "name")] if "Ada" in text else []

    vault = Redactor(detectors=[names, lambda text: [Span(0, 0, "nothing")]]).vault()
    assert vault.redact({"to": "Hi Ada"}) == {"to": "Hi [NAME_1]"}
    assert vault.strip_secrets("Hi Ada") == "Hi Ada"


@pytest.mark.parametrize("detector", [lambda text: 1 / 0, lambda text: None, lambda text: [(0, 99, "name")]])
def test_a_broken_detector_lets_nothing_through(detector):
    vault = Redactor(detectors=[detector]).vault()
    assert vault.redact("Hi Ada") == vault.redact("Hi Ada") == "[DETECTOR_FAILED_1]"
    with pytest.raises(ModelError, match="detector"):
        vault.mask("Hi Ada")


def test_the_shared_memo_is_bounded_and_holds_no_text():
    redactor = Redactor()
    for index in range(5000):
        redactor.redact({f"plum{index}": f"password=plum-{index}"})
    memos = [redactor._scanner._scans, redactor._scanner._names]
    assert all(len(memo) <= 4096 for memo in memos)
    assert "plum" not in json.dumps(memos)


def test_check_digit_libraries_load_only_for_a_candidate():
    code = (
        "import sys; from toolaware.guards.redactor import Redactor;"
        "Redactor().redact('On 2027-01-04 at 10:30, ada@example.com');"
        "assert not {'phonenumbers', 'stdnum', 'numpy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
