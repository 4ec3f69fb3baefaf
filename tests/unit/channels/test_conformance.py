import importlib
import sys
import textwrap

import pytest

from agent_reach.core.delivery import Envelope, Kind, Outcome
from agent_reach.core.signing import new_secret
from agent_reach.testing.conformance import Conformance, HttpConformance, LocalConformance, sample_delivery
from agent_reach.testing.receiver import Answer, MockReceiver
from agent_reach.testing.smtp import SmtpServer


class TestWebhook(HttpConformance):
    secrets = [new_secret(), "hook-path-word", "proxy-credential"]
    server_error = Kind.RETRY
    garbage = Kind.SENT

    def settings(self, url):
        signing_secret, path, header = self.secrets
        return {
            "type": "webhook",
            "url": f"{url}/{path}",
            "secrets": signing_secret,
            "headers": {"X-Gateway": header},
        }


class TestHttp(HttpConformance):
    secrets = ["review-bearer-word", "review-query-word", "review-body-word"]

    def settings(self, url):
        bearer, query, body = self.secrets
        return {
            "type": "http",
            "url": f"{url}/cases?code={query}",
            "headers": {"Authorization": f"Bearer {bearer}"},
            "body": {"api_key": body, "content": "{{ payload.text }}"},
            "receipt": "case.id",
        }

    def accepted(self, call):
        return Answer(201, {"case": {"id": 7}})


class TestEmail(Conformance):
    secrets = ["smtp-pass/word"]
    to = ["ann@example.com"]
    throttled = server_error = Kind.RETRY
    reads_retry_after = False

    @pytest.fixture
    def provider(self):
        with SmtpServer(login=("agent", "smtp-pass/word")) as smtp:
            yield smtp

    def settings(self, url):
        return {"type": "email", "url": url.replace("//", "//agent:smtp-pass%2Fword@"), "from": "a@example.com"}

    def behave(self, provider, behaviour):
        replies = {"refuse": 554, "throttle": 450, "down": 421, "error": 451, "garbage": "<html>"}
        replies["echo"] = f"554 agent:{self.secrets[0]} may not send"
        provider.data_replies = [replies.get(behaviour, 250)]
        provider.hangs_after_data, provider.disconnects_after_data = behaviour == "hang", behaviour == "reset"

    def sends(self, provider):
        return [mail.text for mail in provider.messages + provider.rejected_messages]


class TestWebsocket(LocalConformance):
    def settings(self):
        return {"type": "websocket"}

    def unfit(self):
        return sample_delivery(envelope=Envelope("with no thread", "support-bot"))


class TestAgent(LocalConformance):
    to = ["peer"]

    def settings(self):
        return {"type": "agent"}

    def config(self):
        return {"agents": {"peer": {}}}

    def unfit(self):
        return sample_delivery(to=["unknown-agent"])


class TestCapture(LocalConformance):
    when_broken = Kind.RETRY

    @pytest.fixture(autouse=True)
    def inbox_path(self, tmp_path):
        self.path = tmp_path / "inbox.jsonl"

    def settings(self):
        return {"type": "capture", "path": str(self.path)}

    def unfit(self):
        return sample_delivery({"text": "x", "format": "rtf"})

    def kept(self, channel):
        return self.path.read_text().splitlines() if self.path.is_file() else []

    def break_store(self, channel):
        self.path.mkdir()


async def test_suite_fails_local_channel_that_reports_stored_message_as_unsent(monkeypatch):
    monkeypatch.setattr("agent_reach.channels.base.Outcome", lambda kind, *args: Outcome(Kind.RETRY, *args))
    suite = TestAgent()
    suite.when_broken = Kind.RETRY
    with pytest.raises(AssertionError, match="reported as unsent"):
        await suite.test_storage_failure_is_neither_sent_nor_refused()


PAGER_SOURCE = """
    from pydantic import SecretStr

    from agent_reach.channels.base import Channel
    from agent_reach.channels.classify import classify
    from agent_reach.core.channel_settings import ChannelSettings
    from agent_reach.text.message import read_message


    class PagerSettings(ChannelSettings):
        base_url: str
        token: SecretStr


    class PagerChannel(Channel[PagerSettings]):
        Settings = PagerSettings

        async def send(self, delivery):
            response = await self.services.http.request(
                "POST",
                self.settings.base_url + "/v1/pages",
                headers={"Authorization": "Bearer " + self.settings.token.get_secret_value()},
                json={"text": read_message(delivery).plain()},
                timeout=self.settings.timeout,
            )
            return classify(response)
"""


@pytest.fixture
def pager(tmp_path, monkeypatch):
    """Install a single-module plugin, with the metadata that pip would write."""
    (tmp_path / "reach_pager.py").write_text(textwrap.dedent(PAGER_SOURCE))
    dist_info = tmp_path / "reach_pager-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: reach-pager\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[agent_reach.channels]\npager = reach_pager:PagerChannel\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("reach_pager", None)


@pytest.mark.usefixtures("pager")
class TestThirdPartyChannel(HttpConformance):
    secrets = ["pager-token-1234"]
    garbage = Kind.SENT

    def settings(self, url):
        return {"type": "pager", "base_url": url, "token": self.secrets[0]}


async def test_suite_fails_channel_that_ignores_response(pager, monkeypatch):
    monkeypatch.setattr(importlib.import_module("reach_pager"), "classify", lambda response: Outcome(Kind.SENT))
    with MockReceiver() as provider, pytest.raises(AssertionError):
        await TestThirdPartyChannel().test_refusal_is_permanent_and_has_detail(provider)


async def test_suite_fails_channel_that_leaks_secret(pager, caplog):
    class LeakySuite(TestThirdPartyChannel):
        secrets = ["word-in-the-path"]

        def settings(self, url):
            return {"type": "pager", "base_url": f"{url}/{self.secrets[0]}", "token": "another-token"}

    with MockReceiver() as provider, pytest.raises(AssertionError, match="a secret leaked"):
        await LeakySuite().test_echoed_request_leaks_no_secret(provider, caplog)
