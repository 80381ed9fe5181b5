import random
import re
from datetime import datetime, timedelta, timezone

import pytest

from toolaware.guards import Redactor
from toolaware.redaction import scanner

KEYS = [
    "id",
    "note",
    "name",
    "value",
    "kind",
    "data",
    "result",
    "password",
    "phone",
    "ada@example.com",
    "密码",
]
LEAVES = [
    None,
    True,
    1.5,
    7,
    4111111111111111,
    5551234567,
    "",
    "plain",
    "Secret",
    "DB_PASSWORD",
    "--password",
]
LEAVES += [
    "hunter2-x9Kq",
    "see hunter2-x9Kq",
    "bo@example.com",
    "ghp_" + "a1B2" * 9,
    "555 123 4567",
    b"bytes",
]


def value(rng, depth):
    kind = rng.choice([dict, dict, list, tuple, None]) if depth else None
    if kind is dict:
        return {key: value(rng, depth - 1) for key in rng.sample(KEYS[: rng.choice([3, 7, 11])], 2)}
    return kind(value(rng, depth - 1) for _ in range(rng.randrange(4))) if kind else rng.choice(LEAVES)


@pytest.mark.parametrize("method", ["redact", "strip_secrets"])
def test_what_was_found_harmless_elsewhere_hides_nothing_here(method):
    rng, warm, changed = random.Random(1), Redactor(), 0
    for _ in range(1500):
        given = value(rng, 3)
        careful = Redactor().vault()
        careful.add_secret("stands nowhere")  # with one known, every key and leaf is looked at
        expected = getattr(careful, method)(given)
        assert getattr(warm.vault(), method)(given) == expected
        changed += expected != given
    assert changed > 300


def test_the_rules_find_nothing_in_a_value_that_is_passed_over_for_its_shape(monkeypatch):
    rng, given = random.Random(2), []
    parts = ["password", "pwd", "token", "sk-", "ghp_", "AKIA", "555", "0171", "12", "4567", *"-_.x"]
    for _ in range(2000):
        zone = timezone(timedelta(minutes=30 * rng.randrange(-20, 20)))
        moment = datetime.fromtimestamp(rng.uniform(0, 4e9), rng.choice([zone, None]))
        given += [
            moment.date().isoformat(),
            moment.isoformat(timespec=rng.choice(["seconds", "milliseconds", "auto"])).replace("+00:00", "Z"),
            "".join(rng.choices(parts, k=rng.randrange(1, 6))),
            rng.randrange(-(10 ** rng.randrange(3, 18)), 10 ** rng.randrange(3, 18)),
        ]
    quick = Redactor().redact([None, *given])
    for shortcut in ("_HARMLESS", "_NO_SECRET"):
        monkeypatch.setattr(scanner, shortcut, re.compile("(?!)"))
    careful = Redactor().vault()
    assert quick[1:] == [careful.redact(each) for each in given] != given


def test_a_hosts_own_pattern_still_matches_a_short_number_or_a_day():
    redactor = Redactor(patterns={"PIN": r"\b\d{6}\b", "BIRTH": r"19\d\d-\d\d-\d\d"})
    assert redactor.redact({"a": 123456, "b": "1980-02-03"}) == {"a": "[PIN_1]", "b": "[BIRTH_1]"}


def test_a_harmless_value_is_still_copied():
    redactor, given = Redactor(), {"rows": [{"id": 1}], "tags": []}
    for _ in range(2):
        copy = redactor.redact(given)
        copy["rows"][0]["id"], copy["tags"][:] = 2, ["a"]
    assert given == {"rows": [{"id": 1}], "tags": []}
