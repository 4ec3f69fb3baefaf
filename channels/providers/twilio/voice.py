"""A phone call through Twilio that reads the message aloud. Any key press acknowledges it."""

import math
from urllib.parse import quote, urlencode
from xml.sax.saxutils import quoteattr

from pydantic import Field

from ....core.delivery import Callback, Delivery, Kind, Outcome
from ....core.status import Action
from ....text.message import TextMessage
from ....text.provider_dialects import TwimlSpeech
from ....text.split import Layout, count_utf8_bytes
from ...base import Inbound, Received
from ...chat import MessagePart, RecallableChannel, create_sent_outcome
from ...provider_api import ProviderAttempt, ProviderError, create_refusal_error, get_string, require_string
from .common import RETRY_FRAGMENT, TwilioChannel, TwilioSettings, build_receipt_callbacks, build_twiml_response

# If the text exceeds either limit, Twilio places a silent call.
MAX_SAY_BYTES, MAX_SAY_URL_ENCODED_BYTES = 3000, 4500
_UNANSWERED_STATUSES = ("canceled", "busy", "no-answer", "failed")


def _measure_speech(text: str) -> int:
    """Return a size that exceeds `MAX_SAY_URL_ENCODED_BYTES` if `text` exceeds either limit."""
    return max(len(quote(text)), math.ceil(count_utf8_bytes(text) * MAX_SAY_URL_ENCODED_BYTES / MAX_SAY_BYTES))


class TwilioVoiceSettings(TwilioSettings):
    """The settings of a `twilio_voice` channel."""

    max_parts: int = Field(1, ge=1, le=1)  # one message is one call
    language: str = Field("en-US", regex=r"^[A-Za-z-]{2,20}$")
    voice: str | None = Field(None, regex=r"^[\w.-]{1,60}$")
    ack_hint: str = Field("Press any key to acknowledge.", max_length=100)


class TwilioVoiceChannel(TwilioChannel[TwilioVoiceSettings], RecallableChannel[TwilioVoiceSettings]):
    """Places one call for each message. The keypad serves as the button of an `ack` prompt."""

    Settings = TwilioVoiceSettings
    can_verify_callbacks = True

    def layout(self, message: TextMessage) -> Layout:
        """Use speech, whatever the format of `message`, and reserve bytes for `ack_hint`."""
        return Layout(TwimlSpeech(), MAX_SAY_URL_ENCODED_BYTES - _measure_speech(self._ack_hint), _measure_speech)

    @property
    def _ack_hint(self) -> str:
        return "\n" + TwimlSpeech().escape_text(self.settings.ack_hint)

    async def send(self, delivery: Delivery) -> Outcome:
        """Place the call for `delivery`, or refuse it if a key press cannot answer its prompt."""
        if delivery.prompt and delivery.prompt.type != "ack":
            detail = "a call supports only an ack prompt; use another channel"
        elif delivery.prompt and not self.callback_url:
            detail = "Twilio cannot report a key press; set public_url"
        else:
            return await super().send(delivery)
        return Outcome(Kind.REFUSED, "cannot_prompt", detail, progress=delivery.progress)

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Place a call that reads `part`, and gathers a key press if Twilio can report it. The receipt is its SID."""
        if url := self.callback_url:
            query = "?" + urlencode({"round": delivery.prompt.round}) if delivery.prompt else ""
            action, speech = quoteattr(url + query + RETRY_FRAGMENT), self._build_say_verb(part.text + self._ack_hint)
            verbs = f'<Gather numDigits="1" finishOnKey="" action={action}>{speech}</Gather>'
        else:
            verbs = self._build_say_verb(part.text)
        response = await self.create_resource(attempt, "Calls", part.to, Twiml=f"<Response>{verbs}</Response>")
        return create_sent_outcome(require_string(response, "sid"))

    async def delete_part(self, message_id: str, attempt: ProviderAttempt) -> None:
        """End the call whose SID is `message_id`. Raises `ProviderError` if it was answered, or has not ended."""
        path = f"/Calls/{quote(message_id, safe='')}"
        status = get_string(await self.call_api(attempt, path), "status")
        if status in ("queued", "initiated", "ringing"):
            status = get_string(await self.call_api(attempt, path, Status="canceled"), "status")
        if status == "in-progress":
            await self.call_api(attempt, path, Status="completed")
        if status in ("in-progress", "completed"):
            raise create_refusal_error("already_heard", "the call was answered, and cannot be recalled")
        if status not in _UNANSWERED_STATUSES:
            raise ProviderError(Outcome(Kind.RETRY, "still_ringing", "the call has not ended yet"))

    async def receive(self, call: Inbound) -> Received:
        """Verify the signature of `call`, and parse it as a status receipt or a key press."""
        fields = self.read_verified_fields(call)
        sid = fields.get("CallSid", "")
        if not (sid and fields.get("Digits")):
            return build_twiml_response(build_receipt_callbacks(fields, sid, fields.get("CallStatus", "")))
        # `To` is trustworthy because Twilio dialled it. The round is in the URL, which is signed.
        user, prompt_round = fields.get("To"), call.query.get("round")
        key_press = Callback("click", f"{sid}:ack", Action.ACK.value, {}, reference=sid, user=user, round=prompt_round)
        return build_twiml_response([key_press], "<Hangup/>")

    def _build_say_verb(self, text: str) -> str:
        voice = f' voice="{self.settings.voice}"' if self.settings.voice else ""
        # The text is read twice, since a person misses its start while picking up the phone.
        return f'<Say language="{self.settings.language}"{voice} loop="2">{text}</Say>'
