"""Where closed requests and audit entries are archived, and how often."""

from pathlib import Path
from typing import Any

from pydantic import SecretStr, root_validator, validator

from ..fields import Duration, StrictModel, create_pair_validator
from ..request import WebUrl
from ..validation import DAY_SECONDS, HOUR_SECONDS


class S3Config(StrictModel):
    """The section `archive.s3`: an S3-compatible bucket."""

    bucket: str
    prefix: str = ""
    endpoint_url: WebUrl | None = None
    region: str | None = None
    # Without these, boto3 uses its default credential chain.
    access_key_id: SecretStr | None = None
    secret_access_key: SecretStr | None = None

    _validate_credentials = create_pair_validator("access_key_id", "secret_access_key")


class ArchiveConfig(StrictModel):
    """The section `archive`. Its destination is either the local directory `folder` or `s3`."""

    folder: Path | None = None
    s3: S3Config | None = None
    every: Duration = HOUR_SECONDS
    encrypt: bool = True

    @validator("every")
    def _validate_interval(cls, interval_seconds: float) -> float:
        if not 1 <= interval_seconds <= DAY_SECONDS:
            raise ValueError("must be from 1s to 24h, so that several runs fit into Temporal's retention")
        return interval_seconds

    @root_validator(skip_on_failure=True)
    def _validate_destination(cls, values: dict[str, Any]) -> dict[str, Any]:
        if bool(values["folder"]) == bool(values["s3"]):
            raise ValueError("set either folder or s3")
        return values
