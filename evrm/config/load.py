"""Reading the config: flags beat the environment, which beats the file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evrm.config.problems import describe
from evrm.config.schema import Config
from evrm.core.errors import EvrmError
from evrm.core.resources import MIB
from evrm.core.text import decode

MAX_CONFIG_BYTES = MIB


def load_config(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """`flags` has the file's shape; what is None or empty in it was not given."""
    data = read_toml(path) if path else {}
    _validated(data, f"{path}: ")
    for name, section in Config.backend_sections().items():
        if section.VARIABLE and (address := os.environ.get(section.VARIABLE)):
            data.setdefault(name, {})[section.ADDRESS] = address
    for key, value in (flags or {}).items():
        if isinstance(value, dict):
            data.setdefault(key, {}).update(value)
        elif value:
            data[key] = value
    return _validated(data, "--")


def parse_pool(text: str | None) -> dict[str, str]:
    """The value of --pool, as a [pool] table."""
    table = {}
    for item in text.split(",") if text else ():
        key, equals, value = item.partition("=")
        if not equals:
            raise EvrmError(f"--pool: {item!r} has no '='; write cpu=1.5,memory=2GiB,net=100Mbit")
        table[key.strip().lower()] = value
    return table


def read_toml(path: Path, option: str = "--config") -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise EvrmError(f"cannot read {path}: {error.strerror}; check {option}") from None
    if len(raw) > MAX_CONFIG_BYTES:
        raise EvrmError(f"{path} is over the limit of 1 MiB for a config; is it the right file?")
    text = decode(raw).text
    try:
        data = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise EvrmError(
            f'{path} is not valid TOML: {error}; text and amounts need quotes, as in "2GiB"'
        ) from None
    for key in ("model", "state_dir"):
        if isinstance(data.get(key), str):
            data[key] = path.parent.absolute() / os.path.expanduser(data[key])  # noqa: PTH111
    if isinstance(policy := data.get("policy"), str) and ".py:" in policy:
        data["policy"] = str(path.parent.absolute() / os.path.expanduser(policy))  # noqa: PTH111
    return data


def _validated(data: dict[str, Any], source: str) -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise EvrmError(source + describe(error, Config)) from None
