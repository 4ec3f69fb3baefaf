"""The push destination of an agent that is a Dify chat app."""

from typing import Any

from pydantic import SecretStr

from ..fields import Identifier, StrictModel
from ..request import WebUrl


class DifyConfig(StrictModel):
    """The section `agents.NAME.dify`."""

    url: WebUrl  # the API's base URL, such as https://api.dify.ai/v1
    key: SecretStr  # the app's API key
    user: Identifier | None = None  # owns the conversations whose thread IDs name no user
    inputs: dict[str, Any] = {}
