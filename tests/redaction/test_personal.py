import pytest

from toolaware.guards.redactor import Redactor

FOUND = {
    "EMAIL": [
        "ada@example.com",
        "o'brien+x@mail.example.co.uk",
        "José@bücher.example",
        "ada%40example.com",
        "ada[.]l@example[.]com",
    ],
    "PHONE": [
        *("+44 20 7946 0958", "+14155550132", "+1 415-555-0132", "+49 (0)30 901820", "(+34) 612 34 56 78"),
        *("(415) 555-0132", "415.555.0132 x12", "1-800-555-0199", "020 7946 0958", "01 23 45 67 89"),
        "+44\xa020\xa07946\u20110958",
    ],
    "CARD": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "3782-822463-10005",
        "４１１１１１１１１１１１１１１１",
    ],
    "IBAN": ["DE89 3704 0044 0532 0130 00", "gb82west12345698765432", "BE68 5390 0754 7034"],
    "SSN": ["536-90-4399", "536 90 4399"],
    "IP": [
        "203.0.113.7",
        "8.8.8.8",
        "10[.]1[.]2[.]3",
        "2001:db8::1",
        "2001:db8:0:1:2:3:4:5",
        "::ffff:203.0.113.7",
    ],
}


@pytest.mark.parametrize("kind, value", [(kind, value) for kind in FOUND for value in FOUND[kind]])
def test_personal_data_goes_and_its_surroundings_stay(kind, value):
    for frame in ("§", "It is §.", "'§' and more", "(§)", "a\\n§\\nb", "请发给§谢谢", "§, §", "2027-01-04 §"):
        assert Redactor().redact(frame.replace("§", value)) == frame.replace("§", f"[{kind}_1]")


@pytest.mark.parametrize(
    "value, expected",
    [
        ("Call me on 4155550132", "Call me on [PHONE_1]"),
        ("SSN: 536904399", "SSN: [SSN_1]"),
        ({"phoneNumber": 4155550132, "id": 4155550132}, {"phoneNumber": "[PHONE_1]", "id": 4155550132}),
        ("4111 1111 1111 1111 12/27", "[CARD_1] 12/27"),
        ("qty 2 4111 1111 1111 1111", "qty 2 [CARD_1]"),
        ("415-555-0132 415-555-0133 536-90-4399", "[PHONE_1] [PHONE_2] [SSN_1]"),
        ("+14155550132 10:30", "[PHONE_1] 10:30"),
        ("2019 4111 1111 1111 1111", "2019 [CARD_1]"),
        ("(415) 555-0132 24 hours", "[PHONE_1] 24 hours"),
        ("020 7946 0958 2027-01-04", "[PHONE_1] 2027-01-04"),
        ("10.0.0.1:8080 10.0.0.2-10.0.0.9", "[IP_1]:8080 [IP_2]-[IP_3]"),
        ("http://10.0.0.1/a [2001:db8::1]:80", "http://[IP_1]/a [[IP_2]]:80"),
    ],
)
def test_neighbours_decide_what_a_number_is(value, expected):
    assert Redactor().redact(value) == expected


@pytest.mark.parametrize(
    "value",
    [
        *(
            "2027-01-04",
            "04.01.2027",
            "01/04/27 10:30",
            "2027-01-04T10:30:00.123456+02:00",
            "Call on 2027-01-04",
        ),
        *(
            "01-04-2027 09:00",
            "My phone broke. Order 4155550132",
            "call on 04.01.27",
            "1798761600",
            1798761600005,
            0.4111111111111111,
        ),
        *(
            "41111111-1111-4111-8111-411111111117",
            "00000000-0000-4000-8000-000000000000",
            "de89" + "3704" * 9,
        ),
        *("v1.2.3.4", "version 10.0.0.1", "Chrome/120.0.0.0", "pkg@1.2.3", "1.2.3.4.5", "logo@2x.png"),
        *("$1,234,567.89", "1 234 567 890 €", "+1234567.89", "+51.507351, -0.127758", "2019-2020"),
        *(
            "order 4155550132",
            "ORD-415-555-0132",
            "call_id: 4155550132",
            "tool call 1234567 failed",
            "4111111111111112",
        ),
        *("DE00 3704 0044 0532 0130 00", "a[100::2] std::vector", "00:1a:2b:3c:4d:5e", "978-0-306-40615-7"),
    ],
)
def test_dates_ids_versions_and_prices_stay(value):
    assert Redactor().redact(value) == value


@pytest.mark.parametrize(
    "text",
    [
        "git clone git@github.com:acme/app.git",
        "ssh -T git@gitlab.example.com",
        "ssh://deploy@host.example.com:2222/srv/app",
        "org-12@github.com:app.git",
        "scp a.txt deploy@web.example.com:/var/www",
        "root@web.example.com:~# ls",
        "ssh -i key.pem -p 22 ubuntu@web.example.com",
        "restart getty@tty1.service, then backup@home.daily.timer.",
        "install widget@1.2.3-beta.rc and @acme/ui@2.0.0-next.canary",
        "example.com/mod@v1.4.0.zip and logo@2x.webp",
    ],
)
def test_accounts_on_hosts_units_and_versions_are_no_addresses(text):
    assert Redactor().redact(text) == text


@pytest.mark.parametrize(
    ("frame", "address"),
    [
        ("§: hello", "ada@example.com"),
        ("§:hello", "ada@example.com"),
        ("§:12/03/2027", "ada@example.com"),
        ("ssh-keygen -C §", "ada@example.com"),
        ("https://example.com/users/§/orders", "ada@example.com"),
        *(("§", each) for each in ("ada@163.com", "ada@1.2.example.com", "digit@example.com")),
        *(("§", each) for each in ("ada@customer.service.example.com", "ada@acme.services")),
    ],
)
def test_an_address_that_resembles_those_goes(frame, address):
    assert Redactor().redact(frame.replace("§", address)) == frame.replace("§", "[EMAIL_1]")
