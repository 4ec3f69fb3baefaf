"""The activity that verifies a decision signal."""

from dataclasses import dataclass

from temporalio import activity

from ..core import names
from ..core.decision import DecisionVerification
from ..core.errors import Unauthorized
from ..core.security.tokens import DecisionClaims
from ..services.live_config import LiveConfig


@dataclass
class DecisionActivities:
    """The activity `VERIFY_DECISION`."""

    live_config: LiveConfig

    @activity.defn(name=names.VERIFY_DECISION)
    async def verify_decision(self, token: str) -> DecisionVerification:
        """Decrypt `token`. The result has no claims if the token is invalid, or its person was removed."""
        config = self.live_config.config
        try:
            claims = self.live_config.tokens.decode(DecisionClaims, token)
        except Unauthorized:
            return DecisionVerification()
        if claims.person and claims.person not in config.people:
            return DecisionVerification()
        return DecisionVerification(claims, claims.person in config.operators, min(len(config.operators), 2))
