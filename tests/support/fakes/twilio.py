import base64
import hmac
import re
from urllib.parse import parse_qsl, quote, urlencode
from xml.etree import ElementTree

from agent_reach.testing.receiver import Answer
from support.fakes.provider import FakeProvider, ProviderCallback, count_utf16_units


def build_error(status, code, description):
    return Answer(status, {"code": code, "message": description, "status": status})


class FakeTwilio(FakeProvider):
    to = "+14155550123"
    account_sid, auth_token = "AC0123456789", "twilio-auth-token"

    def build_settings(self, **overrides):
        credentials = {"account_sid": self.account_sid, "auth_token": self.auth_token, "from": "+14155550100"}
        return {"type": self.type, "base_url": self.url, **credentials, **overrides}

    def handle_call(self, call):
        credentials = base64.b64encode(f"{self.account_sid}:{self.auth_token}".encode()).decode()
        if call.headers["authorization"] != f"Basic {credentials}":
            return build_error(401, 20003, "Authenticate")
        path = call.path.removeprefix(f"/2010-04-01/Accounts/{self.account_sid}").removesuffix(".json")
        form = dict(parse_qsl(call.body.decode()))
        if not path:
            return {"sid": self.account_sid}
        if path != self.resource:
            return self.handle_existing_resource(self.find_message(path.rpartition("/")[2]), form)
        if not re.fullmatch(r"\+\d{8,15}", to := form["To"].replace(" ", "")):
            return build_error(400, 21211, f"The 'To' number {to} is not a valid phone number.")
        if self.is_over_quota():
            return build_error(429, 20429, "Too Many Requests")
        if count_utf16_units(form[self.content_field]) > self.max_length:
            return build_error(400, 21617, f"{self.content_field} exceeds the {self.max_length} character limit.")
        message = self.store_message(f"SID{self.generate_id()}", to, self.parse_text(form[self.content_field]), form)
        return Answer(201, {"sid": message.id, "status": "queued", "to": to, "body": form[self.content_field]})

    def build_signed_callback(self, url, **fields):
        """Return a callback signed for `url`, which a request supplied. Pass `send` the URL without its query."""
        url = url.partition("#")[0]
        text = url + "".join(name + fields[name] for name in sorted(fields))
        signature = base64.b64encode(hmac.digest(self.auth_token.encode(), text.encode(), "sha1")).decode()
        query = dict(parse_qsl(url.partition("?")[2]))
        return ProviderCallback(urlencode(fields).encode(), {"x-twilio-signature": signature}, query)


class FakeTwilioSms(FakeTwilio):
    type, resource, content_field, max_length = "twilio_sms", "/Messages", "Body", 1600
    parse_text = staticmethod(str)

    def build_receipt(self, message, status, **overrides):
        return self.build_signed_callback(
            message.request["StatusCallback"], MessageSid=message.id, MessageStatus=status, **overrides
        )

    def build_reply(self, message, text, user):
        fields = {"MessageSid": f"SID{self.generate_id()}", "SmsStatus": "received", "From": user, "Body": text}
        return self.build_signed_callback(message.request["StatusCallback"], **fields)


class FakeTwilioVoice(FakeTwilio):
    type, resource, content_field, max_length = "twilio_voice", "/Calls", "Twiml", 4000
    call_status = "ringing"

    def parse_text(self, twiml):
        text = "".join(ElementTree.fromstring(twiml).itertext())
        return text if len(text.encode()) <= 3000 and len(quote(text)) <= 4500 else ""  # a silent call

    def handle_existing_resource(self, message, form):
        if form.get("Status") == "completed" or (form and self.call_status == "ringing"):
            self.call_status = form["Status"]
        return {"sid": message.id, "status": self.call_status}

    def build_receipt(self, message, status):
        return self.build_signed_callback(message.request["StatusCallback"], CallSid=message.id, CallStatus=status)

    def build_key_press(self, message, key="1"):
        action = ElementTree.fromstring(message.request["Twiml"]).find("Gather").get("action")
        return self.build_signed_callback(
            action, CallSid=message.id, CallStatus="in-progress", To=message.to, Digits=key
        )
