import pytest

from agent_reach import ConfigError
from agent_reach.channels.registry import parse_channel_settings
from agent_reach.core.config_file import load_client_config, load_config

BASE_CONFIG = """\
payload_keys: [a-payload-key-that-is-long]
link_keys: [a-link-key-that-is-long]
channels:
  mail: {type: email, url: "smtp://127.0.0.1:2525", from: agent@example.com}
"""


@pytest.fixture
def write_config(tmp_path):
    def write_file(text):
        (path := tmp_path / "reach.yaml").write_text(text)
        return path

    return write_file


@pytest.mark.parametrize(
    ("extra_yaml", "expected_message"),
    [
        ("default_chanel: mail", "unknown key 'default_chanel'; did you mean 'default_channel'"),
        ("default_channel: mial", "default_channel: there is no channel 'mial'; did you mean 'mail'"),
        ("escalation: {stuck_after: soon}", "escalation.stuck_after: 'soon' is not a duration; write it as"),
        ("agents: {bot: {key: '${NOT_SET_ANYWHERE}'}}", "agents.bot.key: the environment variable NOT_SET_ANYWHERE"),
        ("agents: {bot: {callback_url: 'http://127.0.0.1:1'}}", "agents.bot.secrets: is required"),
        ("agents: {bot: {secrets: [short]}}", "agents.bot.secrets: a secret is whsec_"),
        ("public_url: https://reach.example.com\nagents: {a: {key: short}}", "a key can be guessed"),
        ("call_rate: 0.5/s", "must allow a call"),
        ("agents: {a: {key: same}, b: {key: same}}", "used twice"),
        ("agents: {'a:b': {}}", "not a valid name"),
        ("  hook: {type: webhok}", "channels.hook.type: there is no channel type 'webhok'; did you mean 'webhook'"),
        ("  hook: {type: capture, rate: fast}", "channels.hook.rate: 'fast' is not a rate"),
        ("link_keys: [another-secret-link-key]", "line 5: found duplicate key"),
    ],
)
def test_config_error_names_field_without_leaking_secret(write_config, extra_yaml, expected_message):
    with pytest.raises(ConfigError) as error:
        parse_channel_settings(load_config(write_config(BASE_CONFIG + extra_yaml)))
    assert expected_message in str(error.value) and "link-key" not in str(error.value)


def test_environment_variable_cannot_change_file_structure(write_config, monkeypatch):
    monkeypatch.setenv("BOT_KEY", "x}, admin: {key: y")
    agents = load_config(write_config(BASE_CONFIG + "agents: {bot: {key: '${BOT_KEY}'}}")).agents
    assert {name: agent.key.get_secret_value() for name, agent in agents.items()} == {"bot": "x}, admin: {key: y"}


def test_phone_number_is_kept_as_string(write_config):
    config = load_config(write_config(BASE_CONFIG + "people: {ada: {addresses: {mail: +4915112345678}}}"))
    assert config.people["ada"].addresses == {"mail": "+4915112345678"}


def test_client_config_ignores_variables_of_other_sections(write_config):
    assert load_client_config(write_config(BASE_CONFIG + "agents: {bot: {key: '${NOT_SET_ANYWHERE}'}}")).payload_keys
