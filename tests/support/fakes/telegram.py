import json
from xml.etree import ElementTree

from agent_reach.testing.receiver import Answer
from support.fakes.provider import FakeProvider, ProviderCallback, count_utf16_units


def build_error(status, description, **parameters):
    return Answer(status, {"ok": False, "error_code": status, "description": description, "parameters": parameters})


def get_html_error(text):
    try:
        root = ElementTree.fromstring(f"<b>{text}</b>")
    except ElementTree.ParseError:
        return "can't parse entities"
    tags, visible_text = [element.tag for element in root.iter()][1:], "".join(root.itertext())
    if set(tags) - {"b", "i", "s", "a", "code", "pre"} or len(tags) > 100:
        return "unsupported start tag, or too many entities"
    if count_utf16_units(visible_text) > 4096:
        return "message is too long"
    return None if visible_text.strip() else "message text is empty"


class FakeTelegram(FakeProvider):
    to = "4242"
    token, secret_token = "123456:telegram-bot-token", "telegram-webhook-secret"

    def build_settings(self, **overrides):
        secrets = {"token": self.token, "secret_token": self.secret_token}
        return {"type": "telegram", "base_url": self.url, **secrets, **overrides}

    def handle_call(self, call):
        body, (bot, method) = call.json, call.path.split("/")[1:]
        if bot != f"bot{self.token}":
            return build_error(401, "Unauthorized")
        if "text" in body and (html_error := get_html_error(body["text"])):
            return build_error(400, f"Bad Request: {html_error}")
        if method == "sendMessage":
            return self._send_message(body)
        if method != "getMe":
            if not (message := self.find_message(body["message_id"])) or message.to != body["chat_id"]:
                return build_error(400, "Bad Request: message to delete not found")
            message.is_recalled, message.edited_text, message.buttons = method == "deleteMessage", body.get("text"), {}
        return {"ok": True, "result": True}

    def _send_message(self, body):
        if body["chat_id"] == "nobody":
            return build_error(400, "Bad Request: chat not found")
        rows = body.get("reply_markup", {}).get("inline_keyboard", [])
        buttons = {button["text"]: button["callback_data"] for row in rows for button in row}
        if any(len(value.encode()) > 64 for value in buttons.values()):
            return build_error(400, "Bad Request: BUTTON_DATA_INVALID")
        if self.is_over_quota():
            return build_error(429, "Too Many Requests: retry after 7", retry_after=7)
        message = self.store_message(self.generate_id(), body["chat_id"], body["text"], body, buttons)
        return {"ok": True, "result": self._serialize_message(message)}

    def _serialize_message(self, message):
        chat = {"id": int(message.to), "type": "group" if message.to.startswith("-") else "private"}
        return {"message_id": message.id, "from": {"is_bot": True}, "chat": chat, "text": message.text}

    def build_click(self, message, label, user):
        query = {"id": "q1", "from": {"id": int(user)}, "data": message.buttons[label]}
        return self.build_update(callback_query=query | {"message": self._serialize_message(message)})

    def build_reply(self, message, text, user, is_quoting=True):
        fields = self._serialize_message(message) | {
            "message_id": self.generate_id(),
            "from": {"id": int(user)},
            "text": text,
        }
        fields |= {"reply_to_message": self._serialize_message(message)} if is_quoting else {}
        return self.build_update(message=fields)

    def build_update(self, **fields):
        body = json.dumps({"update_id": self.generate_id(), **fields}).encode()
        return ProviderCallback(body, {"x-telegram-bot-api-secret-token": self.secret_token})
