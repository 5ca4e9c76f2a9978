import random
import string
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrapy_pushback.core.scopes.names import current_name, current_rule_key
from scrapy_pushback.protocol.keys import mask_path
from scrapy_pushback.protocol.masking import mask_url, slot_name

HEX = "9aa3d95b3bc440fa88ea12eaa4456161"


@pytest.mark.parametrize(
    "slot",
    [
        *("api", "slow-lane", "slot12", "worker_3", "product images", "12", "a b/c", "key-1"),
        *("example.com", "example.com:8080", "example.com:search", "192.0.2.7", "2001:db8::1"),
        *("d111111abcdef8ghij2345.cloudfront.net", "xn--e1afmkfd.xn--vermgensberatung-pwb"),
        *("zyte-api@example.com", "zyte-api@localhost", "http://proxy:8080", "proxy:8080"),
        *("https://example.com/shop/blue-shoes-42?page=2", "searchResultsOfTheShop", "keycloak"),
    ],
)
def test_a_plain_slot_stays_readable(slot):
    assert slot_name(slot) == current_name(slot) == slot


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        *((form, HEX) for form in ("{}", "shop-{}", "example.com/{}", "example.com:{}", "a@{}")),
        *(("{}", key) for key in ("sk-live-alpha", "sk-held-0123456789", "AKIAIOSFODNN7EXAMPLE")),
        ("{}", "550e8400-e29b-41d4-a716-446655440000"),
        ("eyJhbGciOiJIUzI1NiJ9.e30.{}", "ZRrHA1JJJW8opsbCGfG_HACGpVUMN_a9IV7pAx_Zmeo"),
        *((form, "hunter") for form in ("ann:{}", "proxy.example:8080:ann:{}", "Bearer {}")),
        *((f"http://ann:{{}}{mark}x@proxy.example", "hunter") for mark in "/#?@"),
        ("http://ann:12/{}@proxy.example", "hunter"),
    ],
)
def test_a_slot_with_a_secret_is_hidden_and_stays_distinct(form, secret):
    name = slot_name(form.format(secret))
    assert secret.lower() not in name.lower()
    assert name != slot_name(form.format(f"{secret[:-1]}7"))
    assert current_name(name) == name


@pytest.mark.parametrize(
    "path",
    [
        "/Sony-WH-1000XM5-Wireless-Headphones/dp/B09XS7JWHH",
        "/2024/05/a-day-in-the-life-of-a-dog.html",
        "/api/v10/channels/1234567890123456789/messages",
        "/api/getUserAccountDetailsById",
        "/oauth/token/refresh",
        "/wiki/%D0%9F%D1%80%D0%B8%D0%B2%D0%B5%D1%82",
    ],
)
def test_a_plain_path_stays_readable(path):
    assert mask_url(f"https://{HEX}.example{path}") == f"https://{HEX}.example{path}"


@pytest.mark.parametrize(
    ("path", "secret"),
    [
        ("/v3/{}.json", HEX),
        ("/bot123456:{}/getMe", "ABC-DEF1234ghIkl-zyx57W2v1u123ew11"),
        ("/api/key/{}/items", "hunter2"),
    ],
)
def test_a_key_in_a_path_is_hidden(path, secret):
    assert secret not in mask_url(f"https://example.com{path.format(secret)}?page=2")


@pytest.mark.parametrize(
    "alphabet", ["0123456789abcdef", string.ascii_letters, f"{string.ascii_letters}0123456789-_"]
)
def test_random_keys_are_found(alphabet):
    chance = random.Random(0)
    keys = ["".join(chance.choices(alphabet, k=32)) for _ in range(1000)]
    keys.append(str(uuid.UUID(int=chance.getrandbits(128))))
    assert sum(key in mask_path(f"/{key}") or key in slot_name(key) for key in keys) <= 10


@given(st.lists(st.sampled_from([*"/:@#?=.* ", "http://", "a", "key", "a.example", "80", HEX])))
def test_todays_names_are_never_renamed(parts):
    text = "".join(parts)
    assert current_name(slot_name(text)) == slot_name(text)
    assert mask_path(mask_path(text)) == mask_path(text)


@pytest.mark.parametrize(
    ("stored", "slot"),
    [
        (HEX, HEX),
        ("proxy.example:8080:ann:hunter", "proxy.example:8080:ann:hunter"),
        ("eyj9.e30.zrrha1jjjw8opsbcgfg", "eyJ9.e30.ZRrHA1JJJW8opsbCGfG"),
        ("***@example.com#1fa328d5", "zyte-api@example.com"),
    ],
)
def test_what_a_release_stored_has_its_slots_name(stored, slot):
    assert current_name(stored) == slot_name(slot)


def test_a_stored_path_loses_only_its_key():
    key = mask_path(HEX)
    for form in ("a.example/v3/{} [limit] [account 0123456789ab]", "a.example [path /v3/{}]"):
        assert current_name(form.format(HEX)) == form.format(key)
        assert current_rule_key(f"path {form.format(HEX)}") == f"path {form.format(key)}"
