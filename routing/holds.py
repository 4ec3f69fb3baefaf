"""The deliberate delays of a message: its agent's pause, and its recipient's quiet hours."""

from ..core.attempts import DeliveryRef, Wait
from ..core.views import format_timestamp
from .policy import Policy

# The first of the growing intervals that cover a lost resume signal, and a change of quiet hours.
RECHECK_SECONDS = 10.0


def find_hold(policy: Policy, ref: DeliveryRef, now: float) -> Wait | None:
    """Return the hold on the delivery `ref` at the time `now`, or None. A P0 ignores quiet hours."""
    if pause := policy.state.paused.get(ref.envelope.agent_id):
        return Wait(RECHECK_SECONDS, f"{ref.envelope.agent_id} is paused by {pause.by}", is_hold=True)
    default_addresses = channel.settings.to if (channel := policy.channels.get(ref.channel)) else []
    for address in (ref.to or default_addresses) if ref.envelope.priority != "P0" else ():
        name = policy.find_address_owner(ref.channel, address)
        if name and (until := policy.people[name].get_quiet_hours_end(now)):
            return Wait(
                RECHECK_SECONDS, f"{name} has quiet hours until {format_timestamp(until)}", is_hold=True, until=until
            )
    return None
