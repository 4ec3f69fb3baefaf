"""SMS through Twilio, with delivery receipts and replies."""

from pydantic import Field

from ....core.delivery import Delivery, Outcome
from ....text.dialect import Dialect
from ....text.message import TextMessage
from ....text.split import Layout, count_utf16_units
from ...base import Inbound, Received
from ...chat import MAX_PART_COUNT, MessagePart, create_sent_outcome
from ...interactions import build_reply_callbacks
from ...provider_api import ProviderAttempt, get_string, require_string
from .common import TwilioChannel, TwilioSettings, build_receipt_callbacks, build_twiml_response

MAX_BODY_LENGTH = 1600


class TwilioSmsSettings(TwilioSettings):
    """The settings of a `twilio_sms` channel."""

    max_parts: int = Field(10, ge=1, le=MAX_PART_COUNT)  # each part is billed as up to 24 segments
    # A sender's number can be spoofed, so by default a reply is attributed to no named person.
    trust_sender: bool = False


class TwilioSmsChannel(TwilioChannel[TwilioSmsSettings]):
    """Sends each part as one Twilio message."""

    Settings = TwilioSmsSettings

    def layout(self, message: TextMessage) -> Layout:
        """Use plain text, whatever the format of `message`."""
        return Layout(Dialect(), MAX_BODY_LENGTH, count_utf16_units)

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part`. The receipt is the message's SID."""
        response = await self.create_resource(attempt, "Messages", part.to, Body=part.text)
        # A reply will carry the number as Twilio has normalized it.
        return create_sent_outcome(require_string(response, "sid"), f"from:{get_string(response, 'to') or part.to}")

    async def receive(self, call: Inbound) -> Received:
        """Verify the signature of `call`, and parse it as a delivery receipt or a reply."""
        fields = self.read_verified_fields(call)
        sid, sender = fields.get("MessageSid", ""), fields.get("From", "")
        if (status := fields.get("MessageStatus", "received")) != "received":
            return build_twiml_response(build_receipt_callbacks(fields, sid, status))
        user = sender if self.settings.trust_sender else None
        return build_twiml_response(build_reply_callbacks(fields.get("Body", ""), sid, user, f"from:{sender}"))
