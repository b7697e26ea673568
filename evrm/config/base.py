"""Building blocks of the config's sections."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

from evrm.units import parse_bytes, parse_cores, parse_rate, parse_seconds

Cores = Annotated[float, BeforeValidator(parse_cores)]
Bytes = Annotated[float, BeforeValidator(parse_bytes)]
Rate = Annotated[float, BeforeValidator(parse_rate)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
