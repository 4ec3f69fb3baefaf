"""The stack configuration that the release fixtures were recorded with. Its keys must never change."""

import json
import lzma
from pathlib import Path

from support.helpers import build_email_settings, build_webhook_settings

from agent_reach.testing.stack import Stack

FIXTURES_DIRECTORY = Path(__file__).parent / "releases"
RELEASE_DIRECTORIES = sorted(FIXTURES_DIRECTORY.iterdir(), key=lambda path: [*map(int, path.name.split("."))])
WEBHOOK_SECRET = "whsec_dGhlIHNlY3JldCBvZiB0aGUgZml4dHVyZXM="
PAYLOAD_KEY = "the payload key of the fixtures"
LINK_KEY = "the link key of the fixtures"
TEN_YEARS = "3650d"


def load_histories(release_directory):
    return json.loads(lzma.decompress((release_directory / "histories.json.xz").read_bytes()))


def create_fixture_stack(receiver, smtp, archive_directory):
    return Stack(
        {
            "payload_keys": [PAYLOAD_KEY],
            "link_keys": [LINK_KEY],
            "channels": {
                "hook": build_webhook_settings(receiver),
                "once": build_webhook_settings(receiver, retry=[]),
                "slow": build_webhook_settings(receiver, retry=[TEN_YEARS]),
                "narrow": build_webhook_settings(receiver, concurrency=1),
                "mail": build_email_settings(smtp),
            },
            "rules": [
                {"match": {"intent": "fall"}, "channel": "once", "fallback": [{"channel": "mail"}]},
                {
                    "match": {"intent": "page"},
                    "channel": "mail",
                    "fallback": [{"channel": "hook", "after": "200ms"}],
                },
                {"match": {"intent": "gate"}, "channel": "hook", "approval": {"approvers": ["ada"]}},
                {"match": {"intent": "digest"}, "channel": "mail", "digest": "300ms"},
            ],
            "default_channel": "hook",
            "people": {"ada": {"addresses": {"mail": "ada@example.com"}}},
            "escalation": {"channel": "mail", "stuck_after": "1s"},
            "archive": {"folder": str(archive_directory), "every": "24h"},
            "threads": {"gap_timeout": "200ms"},
        }
    )
