import json

import pytest

from tests.support.turns import pipeline, scripted
from toolaware import tool
from toolaware.errors import ConfigError
from toolaware.guards import Redactor

WALLET = "0x" + "A0b86991c6" * 4


def strip(value, **options):
    return Redactor(**options).vault().strip_secrets(value)


def forms(value):
    text = json.dumps(value)
    return [value, text, json.dumps(value, ensure_ascii=False, indent=2), repr(value), json.dumps(text)]


NOT_SECRETS = {
    "pass": [118, 0, 0.975, "118/120", "98%", "yes", "PASS", "failed", "Gold", "Season Pass", [1, 2]],
    "token": ["USDC", "stETH", "USDC.e", "Ethereum", "the", "Wrapped Ether", 7, "比特币", ["ETH", "DAI"]],
    "base_token": ["WETH", {"symbol": "USDC", "name": "USD Coin", "decimals": 6, "address": WALLET}],
    "credentials": [
        "MD, FACC",
        "PhD",
        "PA-C",
        "M.D.",
        ["RN", "BSN"],
        "Board-certified in cardiology",
        "Ärztin (MSc)",
    ],
    "prior_authorization": [{"id": "PA-2027-0012", "drug": "Ozempic 1mg", "units": 1200}, "PA-2027-0012"],
    "work_authorization": ["H-1B", "US citizen"],
    "authorization": [
        "approved",
        "NOT_REQUIRED",
        {"status": "pending", "amount": 1200, "date": "2027-01-04"},
    ],
    "cookie": ["chocolate chip", "oatmeal"],
    "cookies": [12],
    "auth": ["oauth2", "none"],
    "pwd": ["/home/ada/project"],
    "api_keys": [3],
    "has_password": [1],
    "api_key": ["not set", "${API_KEY}", "<your api key>", "********"],
    "password": [
        "required",
        ["This field is required."],
        "Must be at least 8 characters.",
        {"min_length": 8},
    ],
}
SECRETS = {
    "booking_token": ["Zx81-kq93-Lm27", "QXKZPWRT", 251675, "valid-token", "swordfish"],
    "token": ["abc123", "qwhzkpxmvrtt", "abcdef", "Bearer opaque"],
    "access_token": ["USDC"],
    "password": [
        "hunter2",
        "swordfish",
        "Open Sesame",
        "My dog has fleas.",
        4821,
        "0042",
        123,
        "admin",
        "a(b)",
    ],
    "pass": ["hunter2", "dragon", "Swordfish", 4821, "correct horse battery staple"],
    "credentials": ["ada:swordfish", "ada / swordfish", "ada hunter2"],
    "Authorization": ["Basic YWRh", "Token opaque"],
    "payment_authorization": ["Zx81-kq93-Lm27"],
    "pwd": ["/x9!kq", "swordfish"],
    "cvv": [123],
}


@pytest.mark.parametrize("name, value", [(name, v) for name in NOT_SECRETS for v in NOT_SECRETS[name]])
def test_a_name_alone_does_not_hide_what_cannot_be_a_credential(name, value):
    for form in forms({name: value, "n": 1}):
        assert strip(form) == form


@pytest.mark.parametrize("name, value", [(name, v) for name in SECRETS for v in SECRETS[name]])
def test_what_can_be_a_credential_goes(name, value):
    assert strip({name: value}) == {name: "[SECRET_1]"}
    for form in forms({name: value})[1:]:
        assert strip(form) == form.replace(str(value), "[SECRET_1]")


def test_an_object_under_a_name_keeps_what_describes_its_secret():
    value = {"credentials": {"username": "ada", "status": "active", "prod": "dragon", "pin": 123}}
    assert strip(value) == {
        "credentials": {**value["credentials"], "prod": "[SECRET_1]", "pin": "[SECRET_2]"}
    }
    cookies = [{"name": "state", "value": "qwerty", "path": "/"}]
    assert strip({"cookies": cookies}) == {"cookies": [{**cookies[0], "value": "[SECRET_1]"}]}
    assert strip({"prior_authorization": {"password": "x"}}) == {
        "prior_authorization": {"password": "[SECRET_1]"}
    }


@pytest.mark.parametrize("name", ["share_token", "shareToken", "Share-Token", "Share Token"])
def test_an_allowed_name_hides_nothing(name):
    for form in (*forms({name: "Zx81-kq93"}), f"?{name}=Zx81-kq93", {"secrets": {name: "Zx81-kq93"}}):
        assert strip(form, allow=["share_token"]) == form != strip(form)


def test_allowing_a_name_spares_no_other_name_and_no_known_secret():
    value = {
        "token": ["given-one", "gh" + "p_" + "Zq7" * 12],
        "access_token": "abc",
        "a": "access token: abc1",
    }
    assert strip(value, allow=["token"], secrets=["given-one"]) == {
        "token": ["[SECRET_1]", "[SECRET_2]"],
        "access_token": "[SECRET_3]",
        "a": "access token: [SECRET_4]",
    }


@pytest.mark.parametrize("allow", ["token", None, [""], [1], b"a"])
def test_allow_takes_a_list_of_names(allow):
    with pytest.raises(ConfigError, match="list of field names"):
        Redactor(allow=allow)


@pytest.mark.parametrize("masked", [False, True])
async def test_a_model_is_shown_the_data_and_not_the_secret(masked):
    @tool(read_only=True)
    def look() -> dict:
        return {"token": "USDC", "credentials": "MD, FACC", "share_token": "Ab12-cd34", "password": "hunter2"}

    llm = scripted(("look", {}))
    await pipeline(llm, [look], redactor=Redactor(mask_for_model=masked, allow=["share_token"])).run("Look")
    prompt = str(llm.calls[-1])
    assert [part in prompt for part in ("USDC", "MD, FACC", "Ab12-cd34", "hunter2")] == [
        True,
        True,
        True,
        False,
    ]
