import base64
import hmac
import time

from support.fakes.provider import FakeProvider
from support.fakes.wecom import OK, build_error


class FakeDingtalk(FakeProvider):
    access_token, secret = "dingtalk-access-0123456789", "SECdingtalk-secret"
    keyword = ""

    def build_settings(self, **overrides):
        url = f"{self.url}/robot/send?access_token={self.access_token}"
        return {"type": "dingtalk", "url": url, "secret": self.secret, **overrides}

    def handle_call(self, call):
        if call.query.get("access_token") != self.access_token:
            return build_error("400101", "access_token is not exist")
        timestamp = call.query.get("timestamp", "0")
        mac = hmac.digest(self.secret.encode(), f"{timestamp}\n{self.secret}".encode(), "sha256")
        if call.query.get("sign") != base64.b64encode(mac).decode() or time.time() - int(timestamp) / 1000 > 3600:
            return build_error(310000, "sign not match")
        if len(call.body) > 20_000:
            return build_error(460101, "message too long, exceed 20000 bytes")
        content = call.json[call.json["msgtype"]]
        text = content["content"] if call.json["msgtype"] == "text" else content["title"] and content["text"]
        if not text or self.keyword not in text:
            return build_error(310000, "keywords not in content")
        if self.is_over_quota():
            return build_error(410100, "send too fast")
        if all(message.id != call.json["msgUuid"] for message in self.messages):
            self.store_message(call.json["msgUuid"], self.to, text, call.json)
        return OK
