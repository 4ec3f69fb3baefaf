import hmac
import html
import json
import time
from urllib.parse import urlencode

from agent_reach.testing.receiver import Answer
from support.fakes.provider import FakeProvider, ProviderCallback, count_utf16_units


def build_error(code):
    return {"ok": False, "error": code}


def parse_message(body):
    """Return the text and the buttons of a message, or None if Slack would reject its blocks."""
    texts, buttons = [], {}
    for block in body.get("blocks", []):
        if block["type"] == "actions":
            buttons = {button["text"]["text"]: button["value"] for button in block["elements"]}
            ids = {button["action_id"] for button in block["elements"]}
            if len(ids) < len(block["elements"]) or len(ids) > 25 or max(map(count_utf16_units, buttons)) > 75:
                return None
        else:
            texts += [child["text"] for child in block.get("elements") or [block["text"]]]
    if not all(0 < count_utf16_units(text) <= 3000 for text in texts):
        return None
    return "\n".join(texts) if "blocks" in body else body["text"][:40_000], buttons


class FakeSlack(FakeProvider):
    to = "U1"
    token, signing_secret = "xoxb-fake-slack-token", "slack-signing-secret"

    def build_settings(self, **overrides):
        secrets = {"token": self.token, "signing_secret": self.signing_secret}
        return {"type": "slack", "base_url": self.url, **secrets, **overrides}

    def handle_call(self, call):
        body, method = call.json, call.path.removeprefix("/api/")
        if call.headers["authorization"] != f"Bearer {self.token}":
            return build_error("invalid_auth")
        if method == "auth.test":
            return {"ok": True}
        if method != "chat.delete" and not parse_message(body):
            return build_error("invalid_blocks")
        if method == "chat.postMessage":
            return self._post_message(body)
        if not (message := self.find_message(body["ts"])) or body["channel"] != f"D{message.to}":
            return build_error("message_not_found")
        if method == "chat.delete":
            message.is_recalled = True
        else:
            message.edited_text, message.buttons = parse_message(body)
        return {"ok": True}

    def _post_message(self, body):
        if body["channel"] == "nobody":
            return build_error("channel_not_found")
        if self.is_over_quota():
            return Answer(429, build_error("ratelimited"), {"Retry-After": "7"})
        text, buttons = parse_message(body)
        message = self.store_message(f"1688000000.{self.generate_id()}00", body["channel"], text, body, buttons)
        return {"ok": True, "channel": f"D{message.to}", "ts": message.id, "message": body}

    def build_handshake(self, challenge):
        return self.build_signed_callback(json.dumps({"type": "url_verification", "challenge": challenge}).encode())

    def build_click(self, message, label, user):
        payload = {"type": "block_actions", "user": {"id": user}}
        payload["container"] = {"channel_id": f"D{message.to}", "message_ts": message.id}
        payload["actions"] = [{"value": message.buttons[label], "action_ts": f"1688000001.{self.generate_id()}"}]
        return self.build_signed_callback(urlencode({"payload": json.dumps(payload)}).encode())

    def build_reply(self, message, text, user, is_quoting=True, mrkdwn=None, **overrides):
        event = {"type": "message", "channel": f"D{message.to}", "channel_type": "im", "user": user}
        event |= {"text": mrkdwn or html.escape(text, quote=False)}
        event |= {"thread_ts": message.id} if is_quoting else {}
        body = {"type": "event_callback", "event_id": f"Ev{self.generate_id()}", "event": event | overrides}
        body["authorizations"] = [{"user_id": "UBOT", "is_bot": True}]
        return self.build_signed_callback(json.dumps(body).encode())

    def build_signed_callback(self, body, age_seconds=0):
        timestamp = str(int(time.time() - age_seconds))
        signature = hmac.new(self.signing_secret.encode(), b"v0:%s:%s" % (timestamp.encode(), body), "sha256")
        headers = {"x-slack-request-timestamp": timestamp, "x-slack-signature": f"v0={signature.hexdigest()}"}
        return ProviderCallback(body, headers)
