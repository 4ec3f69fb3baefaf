import pytest
from support.fakes import chats

from agent_reach.core.delivery import Kind
from agent_reach.testing.conformance import HttpConformance


class FakeProviderConformance(HttpConformance):
    """The suite injects the failures, and the fake responds to a valid request."""

    secret_names = ()

    @pytest.fixture
    def provider(self):
        with self.fake_class() as self.fake:
            self.to = [self.fake.to]
            self.secrets = [getattr(self.fake, name) for name in self.secret_names]
            yield self.fake

    def settings(self, url):
        settings = self.fake.build_settings()
        url_keys = settings.keys() & {"url", "base_url"}
        return settings | {key: settings[key].replace(self.fake.url, url) for key in url_keys}

    def accepted(self, call):
        return self.fake.handle_call(call)

    def preliminary(self, call):
        return self.fake.handle_call(call) if call.path.endswith(("/gettoken", "/internal")) else None


class TestWecomRobot(FakeProviderConformance):
    fake_class, secret_names = chats.FakeWecomRobot, ["key"]


class TestWecomApp(FakeProviderConformance):
    fake_class, secret_names = chats.FakeWecomApp, ["secret", "callback_token", "aes_key"]


class TestDingtalk(FakeProviderConformance):
    fake_class, secret_names = chats.FakeDingtalk, ["access_token", "secret"]


class TestFeishuBot(FakeProviderConformance):
    fake_class, secret_names = chats.FakeFeishuBot, ["hook_id", "secret"]


class TestFeishuApp(FakeProviderConformance):
    fake_class, secret_names = chats.FakeFeishuApp, ["app_secret", "verification_token", "encrypt_key"]


class TestSlack(FakeProviderConformance):
    fake_class, secret_names = chats.FakeSlack, ["token", "signing_secret"]


class TestTelegram(FakeProviderConformance):
    fake_class, secret_names = chats.FakeTelegram, ["token", "secret_token"]


class TestTwilioSms(FakeProviderConformance):
    fake_class, secret_names = chats.FakeTwilioSms, ["auth_token"]


class TestTwilioVoice(FakeProviderConformance):
    fake_class, secret_names = chats.FakeTwilioVoice, ["auth_token"]


class TestApprise(HttpConformance):
    secrets = ["apprise-password"]
    # Apprise exposes no response header, and its JSON service checks only the HTTP status.
    reads_retry_after = False
    garbage = Kind.SENT

    def settings(self, url):
        return {"type": "apprise", "url": url.replace("http://", "json://user:apprise-password@")}
