import base64
import hashlib
import hmac
import json
import os
import time

from agent_reach.testing.receiver import Answer
from support.fakes.provider import FakeProvider, ProviderCallback, TokenIssuerMixin, encrypt_aes_cbc

OK = {"code": 0, "msg": "success"}


def build_error(code, description, status=400, headers=None):
    return Answer(status, {"code": code, "msg": description}, headers or {})


def parse_content(content):
    """Return the text and the buttons of a text message or a card."""
    if "elements" not in content:
        return content["text"], {}
    texts, buttons = [], {}
    for element in content["elements"]:
        if element["tag"] == "action":
            buttons = {button["text"]["content"]: button["value"] for button in element["actions"]}
        else:
            texts += [child["content"] for child in element.get("elements") or [element.get("text", element)]]
    return "\n".join(texts), buttons


class FakeFeishuBot(FakeProvider):
    hook_id, secret = "0f1e2d3c-feishu-hook-id", "feishu-bot-secret"

    def build_settings(self, **overrides):
        url = f"{self.url}/open-apis/bot/v2/hook/{self.hook_id}"
        return {"type": "feishu", "url": url, "secret": self.secret, **overrides}

    def handle_call(self, call):
        body = call.json
        if call.path != f"/open-apis/bot/v2/hook/{self.hook_id}":
            return build_error(19001, "param invalid: incoming webhook access token invalid", 200)
        mac = hmac.digest(f"{body.get('timestamp')}\n{self.secret}".encode(), b"", "sha256")
        if body.get("sign") != base64.b64encode(mac).decode() or time.time() - int(body["timestamp"]) > 3600:
            return build_error(19021, "sign match fail or timestamp is not within one hour", 200)
        if len(call.body) > 20_000:
            return build_error(9499, "Bad Request")
        if self.is_over_quota():
            return build_error(11232, "frequency limited", 200)
        self.store_message(
            "", self.to, parse_content(body[{"text": "content", "interactive": "card"}[body["msg_type"]]])[0], body
        )
        return OK


class FakeFeishuApp(TokenIssuerMixin, FakeProvider):
    to = "ou_lisi"
    app_secret, verification_token, encrypt_key = "feishu-app-secret", "feishu-verify-token", "feishu-encrypt-key"

    def build_settings(self, **overrides):
        credentials = {"app_id": "cli_1", "app_secret": self.app_secret}
        callback_secrets = {"verification_token": self.verification_token, "encrypt_key": self.encrypt_key}
        return {"type": "feishu", "base_url": self.url, **credentials, **callback_secrets, **overrides}

    def handle_call(self, call):
        if call.path == "/open-apis/auth/v3/tenant_access_token/internal":
            if call.json != {"app_id": "cli_1", "app_secret": self.app_secret}:
                return build_error(10014, "app secret invalid", 200)
            return OK | {"tenant_access_token": self.token or self.issue_token(), "expire": 7200}
        if call.headers["authorization"] != f"Bearer {self.token}":
            return build_error(99991663, "Invalid access token for authorization")
        if len(call.body) > 30_000:
            return build_error(230025, "The length of the message content reaches its limit")
        if call.method == "POST":
            return self._create_message(call.json, call.query["receive_id_type"])
        if not (message := self.find_message(call.path.removeprefix("/open-apis/im/v1/messages/"))):
            return build_error(230110, "Action unavailable as the message has been deleted")
        if call.method == "DELETE":
            message.is_recalled = True
        elif not json.loads(message.request["content"])["config"]["update_multi"]:
            return build_error(230001, "not a shared card")
        else:
            message.edited_text, message.buttons = parse_content(json.loads(call.json["content"]))
        return OK

    def _create_message(self, body, id_type):
        to = body["receive_id"]
        if to == "nobody" or (id_type == "open_id") != to.startswith("ou_"):
            return build_error(230013, "Bot has NO availability to this user")
        if len(body["uuid"]) > 50:
            return build_error(99992402, "field validation failed")
        if self.is_over_quota():
            return build_error(99991400, "request trigger frequency limit", 400, {"x-ogw-ratelimit-reset": "7"})
        message = next((earlier for earlier in self.messages if earlier.request["uuid"] == body["uuid"]), None)
        text, buttons = parse_content(json.loads(body["content"]))
        message = message or self.store_message(f"om_{self.generate_id()}", to, text, body, buttons)
        return OK | {"data": {"message_id": message.id, "chat_id": f"oc_{to}", "body": body}}

    def build_handshake(self, challenge):
        event = {"type": "url_verification", "token": self.verification_token, "challenge": challenge}
        return ProviderCallback(self._encrypt_event(event))

    def build_click(self, message, label, user):
        event = {"operator": {"open_id": user}, "context": {"open_message_id": message.id}}
        return self.build_event("card.action.trigger", event | {"action": {"value": message.buttons[label]}})

    def build_legacy_click(self, message, label, user):
        click = {"open_id": user, "open_message_id": message.id, "action": {"value": message.buttons[label]}}
        return self._build_signed_callback(
            json.dumps(click | {"token": "c-1"}).encode(), "sha1", self.verification_token
        )

    def build_reply(self, message, text, user, is_quoting=True, **overrides):
        fields = {"message_id": f"om_{self.generate_id()}", "chat_id": f"oc_{message.to}", "chat_type": "p2p"}
        fields |= {"message_type": "text", "content": json.dumps({"text": text})}
        fields |= {"parent_id": message.id} if is_quoting else {}
        fields |= {"create_time": str(int(time.time() * 1000)), **overrides}
        return self.build_event(
            "im.message.receive_v1", {"sender": {"sender_id": {"open_id": user}}, "message": fields}
        )

    def build_event(self, event_type, event):
        header = {"event_id": str(self.generate_id()), "event_type": event_type, "token": self.verification_token}
        body = self._encrypt_event({"schema": "2.0", "header": header, "event": event})
        return (
            self._build_signed_callback(body, "sha256", self.encrypt_key)
            if self.encrypt_key
            else ProviderCallback(body)
        )

    def _encrypt_event(self, event):
        if not self.encrypt_key:
            return json.dumps(event).encode()
        iv, key = os.urandom(16), hashlib.sha256(self.encrypt_key.encode()).digest()
        ciphertext = iv + encrypt_aes_cbc(key, iv, json.dumps(event).encode(), 16)
        return json.dumps({"encrypt": base64.b64encode(ciphertext).decode()}).encode()

    def _build_signed_callback(self, body, algorithm, secret):
        timestamp, nonce = str(int(time.time())), str(self.generate_id())
        headers = {"x-lark-request-timestamp": timestamp, "x-lark-request-nonce": nonce}
        signature = hashlib.new(algorithm, (timestamp + nonce + secret).encode() + body).hexdigest()
        return ProviderCallback(body, headers | {"x-lark-signature": signature})
