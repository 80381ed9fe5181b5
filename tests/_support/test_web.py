import time
from email.utils import formatdate

import pytest

from toolaware._support.web import retry_after, without_states


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": " 0.5 "}, 0.5),
        ({"Retry-After": 7}, 7),
        ({"Retry-After": "7", "Retry-After-Ms": "250"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({}, None),
        *[({"Retry-After": text}, None) for text in ("", "soon", "-1", "nan", "inf", "9" * 400, "²")],
    ],
)
def test_each_form_of_retry_after_is_read_and_nonsense_is_ignored(headers, seconds):
    assert retry_after(headers) == seconds


def test_a_date_counts_from_now():
    assert 3000 < retry_after({"Retry-After": formatdate(time.time() + 3600, usegmt=True)}) <= 3600


def test_only_the_state_of_a_sign_in_is_hidden():
    kept = "https://a.example/issues?state=open and client_id=1"
    given = {"a": ["<https://a.example/in?state=s3cret&client_id=1>", ("/back?code=1&state=s3cret", kept, 7)]}
    assert without_states(given) == {
        "a": ["<https://a.example/in?state=hidden&client_id=1>", ("/back?code=1&state=hidden", kept, 7)]
    }
