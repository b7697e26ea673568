"""Reading the config: flags beat the environment, which beats the file."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from evrm.config.schema import Config
from evrm.errors import EvrmError
from evrm.resources import MIB
from evrm.text import decode

MAX_CONFIG_BYTES = MIB
_ENVIRONMENT = {
    "docker": "DOCKER_HOST",
    "libvirt": "LIBVIRT_DEFAULT_URI",
    "kubernetes": "KUBECONFIG",
}


def load_config(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """`flags` has the file's shape; what is None or empty in it was not given."""
    data = read_toml(path) if path else {}
    _validated(data, f"{path}: ")
    for backend, variable in _ENVIRONMENT.items():
        if url := os.environ.get(variable):
            data.setdefault(backend, {})["url"] = url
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
    return data


def _validated(data: dict[str, Any], source: str) -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise EvrmError(source + describe(error, Config)) from None


def describe(error: ValidationError, model: type[BaseModel]) -> str:
    """The first problem as one line: the key, what is wrong, and what may have been meant."""
    problems = error.errors()
    # A mistyped key also makes the right one go missing; the typo is the cause.
    problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    keys = [part for part in problem["loc"] if isinstance(part, str)]
    where = "".join(f".{p}" if isinstance(p, str) else f"[{p + 1}]" for p in problem["loc"])[1:80]
    if problem["type"] == "extra_forbidden":
        return f"{where} is not a known key; {_suggestion(keys, model)}"
    text = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        text = "must be a table of keys, not a single value"
    elif problem["type"] == "tuple_type":
        text = "must be a list; for tables, write [[double brackets]]"
    elif problem["type"] not in ("value_error", "missing"):
        text = f"{text.replace('Input should', 'must')}, not {str(problem['input'])[:40]!r}"
    return f"{where}: {text}" if where else text


def _suggestion(keys: list[str], model: type[BaseModel]) -> str:
    section = model
    for key in keys[:-1]:
        section = _subsections(section).get(key, section)
    known = _keys(section)
    if close := difflib.get_close_matches(keys[-1].lower(), known, 1):
        return f"did you mean {close[0]}?"
    for name, other in _subsections(model).items():
        if keys[-1] in _keys(other) and other is not section:
            return f"did you mean {name}.{keys[-1]}?"
    if keys[-1] in _keys(model):
        return "it belongs at the top, above the first [table]"
    return f"the keys there are {', '.join(known)}"


def _keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _subsections(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: kind
        for name, field in model.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }
