import base64
import hashlib
import os
import re
import time
from xml.sax.saxutils import escape

from support.fakes.provider import FakeProvider, ProviderCallback, TokenIssuerMixin, encrypt_aes_cbc

OK = {"errcode": 0, "errmsg": "ok"}


def build_error(code, description):
    return {"errcode": code, "errmsg": description}


class FakeWecomRobot(FakeProvider):
    key = "693a91f6-7aaa-4bc4-97a0-0ec2sifa5aaa"

    def build_settings(self, **overrides):
        return {"type": "wecom_robot", "url": f"{self.url}/cgi-bin/webhook/send?key={self.key}", **overrides}

    def handle_call(self, call):
        if call.path != "/cgi-bin/webhook/send" or call.query.get("key") != self.key:
            return build_error(93000, f"invalid webhook url, key={call.query.get('key')}")
        message_type = call.json["msgtype"]
        text = call.json[message_type]["content"]
        if not 0 < len(text.encode()) <= {"text": 2048, "markdown": 4096}[message_type]:
            return build_error(40058, f"{message_type}.content exceed max length")
        if self.is_over_quota():
            return build_error(45009, "api freq out of limit")
        self.store_message("", self.to, text, call.json)
        return OK


class FakeWecomApp(TokenIssuerMixin, FakeProvider):
    to = "ZhangSan"
    callback_age_seconds = 0
    corp_id, secret = "wx49f0ab532d5d035a", "wecom-app-secret-1"
    callback_token, aes_key = "wecom-callback-token", "kWxPEV2UEDyxWpmPdKC3F4dgPDmOvfKX1HGnEUDS1aR"

    def build_settings(self, **overrides):
        credentials = {"corp_id": self.corp_id, "agent_id": 1000002, "secret": self.secret}
        callback_secrets = {"token": self.callback_token, "aes_key": self.aes_key}
        return {"type": "wecom_app", "base_url": self.url, **credentials, **callback_secrets, **overrides}

    def handle_call(self, call):
        if call.path == "/cgi-bin/gettoken":
            if call.query != {"corpid": self.corp_id, "corpsecret": self.secret}:
                return build_error(40001, "invalid credential")
            return OK | {"access_token": self.token or self.issue_token(), "expires_in": 7200}
        if call.query["access_token"] != self.token:
            return build_error(42001, "access_token expired")
        return getattr(self, "_handle_" + call.path.removeprefix("/cgi-bin/message/"))(call.json)

    def _handle_send(self, body):
        if body["agentid"] != 1000002:
            return build_error(40056, "invalid agentid")
        if body["touser"] == "nobody":
            return build_error(81013, "user & party & tag all invalid") | {"invaliduser": "nobody"}
        if self.is_over_quota():
            return build_error(45009, "api freq out of limit")
        if body.get("enable_duplicate_check"):
            for earlier in self.messages:
                if earlier.request == body:
                    return OK | {"msgid": earlier.id, "response_code": f"code-{earlier.id}"}
        content, buttons = body[body["msgtype"]], {}
        if body["msgtype"] == "template_card":
            used_task_ids = [message.request.get("template_card", {}).get("task_id") for message in self.messages]
            if content["task_id"] in used_task_ids or not re.fullmatch(r"[\w@-]{1,128}", content["task_id"]):
                return build_error(42014, "invalid task_id")
            text, buttons = content["sub_title_text"], {
                button["text"]: button["key"] for button in content["button_list"]
            }
            if len(buttons) > 6:
                return build_error(40058, "button_list exceed max size")
        else:
            text = content["content"].encode()[:2048].decode(errors="ignore")  # silently truncated
        message = self.store_message(f"msg{self.generate_id()}", body["touser"], text, body, buttons)
        return OK | {"msgid": message.id, "invaliduser": "", "response_code": f"code-{message.id}"}

    def _handle_recall(self, body):
        for message in self.messages:
            if message.id == body["msgid"]:
                message.is_recalled = True
                return OK
        return build_error(40058, "invalid msgid")

    def _handle_update_template_card(self, body):
        message = self.find_message(body["response_code"].removeprefix("code-"))
        if not message or message.edited_text or body["userids"] != [message.to]:
            return build_error(60140, "invalid response_code")
        message.edited_text, message.buttons = body["button"]["replace_name"], {}
        return OK

    def build_handshake(self, echo):
        ciphertext, query = self._encrypt_and_sign(echo)
        return ProviderCallback(query=query | {"echostr": ciphertext}, method="GET")

    def build_click(self, message, label, user):
        task_id = message.request["template_card"]["task_id"]
        event = {"Event": "template_card_event", "TaskId": task_id, "EventKey": message.buttons[label]}
        return self.build_event(FromUserName=user, MsgType="event", **event)

    def build_reply(self, message, text, user):
        return self.build_event(FromUserName=user, MsgType="text", Content=text, MsgId=self.generate_id())

    def build_event(self, **fields):
        fields["CreateTime"] = int(time.time())
        elements = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
        ciphertext, query = self._encrypt_and_sign(f"<xml>{elements}</xml>")
        return ProviderCallback(f"<xml><Encrypt><![CDATA[{ciphertext}]]></Encrypt></xml>".encode(), query=query)

    def _encrypt_and_sign(self, text):
        key, data = base64.b64decode(self.aes_key + "="), text.encode()
        plaintext = os.urandom(16) + len(data).to_bytes(4) + data + self.corp_id.encode()
        ciphertext = base64.b64encode(encrypt_aes_cbc(key, key[:16], plaintext, 32)).decode()
        query = {"timestamp": str(int(time.time() - self.callback_age_seconds)), "nonce": str(self.generate_id())}
        signed = "".join(sorted([self.callback_token, ciphertext, *query.values()]))
        return ciphertext, query | {"msg_signature": hashlib.sha1(signed.encode()).hexdigest()}
