import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_reach.core.security.redaction import REMOVED_SECRET_MARKER, redact, redact_response_secrets, register_secrets

deterministic = settings(derandomize=True, deadline=None, database=None)
surrounding_text = st.text(st.sampled_from("ab 中:=\"'(),\n<>"), max_size=12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("to margaret@example.org.", "to mar***@example.org."),
        ("https://user:pw@hooks.example.com/T0/B0?key=abc", "https://hooks.example.com/***"),
        ("Authorization: Bearer abcdef123456", "Authorization: *** ***"),
        ("call +49 151 1234 5678 now", "call ***78 now"),
        ("电话13812345678，密钥sk-abcdefgh123", "电话***78，密钥***"),
        ("attempt 3 took 1500 ms at 2023-07-01", "attempt 3 took 1500 ms at 2023-07-01"),
    ],
)
def test_redact_masks_secrets_and_personal_data(text, expected):
    assert redact(text) == expected


def test_redact_masks_secret_field_names_and_registered_secrets():
    register_secrets(["plain/looking words"])
    fields = {"api_key": 5, "nested": [{"detail": "plain/looking words or plain%2Flooking%20words"}], "key": "k-1"}
    assert redact(fields) == {"api_key": "***", "nested": [{"detail": "*** or ***"}], "key": "k-1"}


@pytest.mark.parametrize(
    ("response_text", "expected"),
    [
        ("ord_91234567", "ord_91234567"),
        ("77-123456-01", "77-123456-01"),
        ("postgres", "postgres"),
        ("123456", REMOVED_SECRET_MARKER),
        ("密码123456。", f"密码{REMOVED_SECRET_MARKER}。"),
        ("pin%3D123456&p=p%40ss%20word", f"pin%3D{REMOVED_SECRET_MARKER}&p={REMOVED_SECRET_MARKER}"),
        ("xa-key-of-another-channelx", f"x{REMOVED_SECRET_MARKER}x"),
    ],
)
def test_short_secret_is_removed_from_response_only_as_whole_word_from_settings(response_text, expected):
    register_secrets(["123456", "postgres", "p@ss word", "a-key-of-another-channel"])
    channel_settings = {"url": "https://me:p%40ss%20word@example.com", "headers": {"x-token": 123456}}
    assert redact_response_secrets({"results": [response_text, 5]}, channel_settings) == {"results": [expected, 5]}


@deterministic
@given(surrounding_text, st.from_regex(r"[a-z]{4}[a-z0-9._+-]{1,20}", fullmatch=True), surrounding_text)
def test_email_address_is_masked_in_any_context(before, name, after):
    assert f"{name}@" not in redact(f"{before}{name}@example.org{after}")


@deterministic
@given(surrounding_text, st.from_regex(r"\+[1-9][0-9]{9,13}", fullmatch=True), surrounding_text)
def test_international_phone_number_is_masked_in_any_context(before, number, after):
    assert number[1:-2] not in redact(f"{before}{number}{after}")
