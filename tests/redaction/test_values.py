import random

import pytest

from toolaware.guards import Redactor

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


def test_a_harmless_value_is_still_copied():
    redactor, given = Redactor(), {"rows": [{"id": 1}], "tags": []}
    for _ in range(2):
        copy = redactor.redact(given)
        copy["rows"][0]["id"], copy["tags"][:] = 2, ["a"]
    assert given == {"rows": [{"id": 1}], "tags": []}
