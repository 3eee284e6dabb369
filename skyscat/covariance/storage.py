"""Settings as netCDF attributes."""

import dataclasses
from typing import Any

from skyscat.covariance.settings import Settings

settings_from_attributes = Settings.from_attributes


def settings_to_attributes(settings: Settings) -> dict[str, Any]:
    """Give the settings as netCDF attributes, which cannot be None."""
    return {key: value for key, value in dataclasses.asdict(settings).items() if value is not None}
