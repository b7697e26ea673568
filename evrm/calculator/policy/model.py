"""The model file: an actor's weights in safetensors, with its description as JSON in the header."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from evrm.calculator.policy.actions import to_action, to_log_multiple
from evrm.calculator.policy.features import FEATURE_SETS, unsqueezed
from evrm.calculator.policy.lasting.decisions import DECISIONS
from evrm.core.errors import EvrmError
from evrm.core.models import FOLDER, shipped_models
from evrm.core.state import Array
from evrm.core.units import printable

FORMAT_VERSION = 2  # a model that decides only shares is written as 1, which has no other actors
MAX_MODEL_BYTES = 4 * 2**20
SHIPPED_MODEL = FOLDER / "default.safetensors"
MOST_LOGIT = 20
MARGIN = 0.85  # the part of the actions' range that the margin over a blend spans
_FEATURE_NAMES = {name: each.names for name, each in FEATURE_SETS.items()} | DECISIONS


class ModelError(EvrmError):
    """A model that cannot be used."""


@dataclass(frozen=True, eq=False)
class Model:
    """A perceptron with ReLU between its layers.

    Its first output is a margin, and alone it is the action. Any others are logits that blend the
    amount features, beside a logit of 0 for the last use; the margin then comes on top of that.
    """

    feature_set: str
    layers: tuple[tuple[Array, Array], ...]  # weight [out, in] and bias [out], float32
    about: dict[str, Any] = field(default_factory=dict)  # recipe, seed, data: for people
    # The actors of lasting decisions, by name. That name is their feature set.
    lasting: Mapping[str, "Model"] = field(default_factory=dict)

    def act(self, features: Array) -> Array:
        """Actions in [-1, 1] for features [features, ...]."""
        values = features.reshape(len(features), -1)
        for index, (weight, bias) in enumerate(self.layers):
            if index:
                np.maximum(values, 0, out=values)
            values = weight @ values
            values += bias[:, None]
        actions: Array = np.tanh(values[0])
        if len(values) > 1:
            weights = np.exp(np.clip(values[1:], -MOST_LOGIT, MOST_LOGIT))
            amounts = unsqueezed(features[: len(weights)].reshape(weights.shape))
            blend = np.einsum("cr,cr->r", weights, amounts) / (1 + weights.sum(0))
            actions = np.clip(to_action(blend + to_log_multiple(MARGIN * actions)), -1, 1)
        return actions.reshape(features.shape[1:])

    def with_actor(self, actor: "Model") -> "Model":
        """This model, with `actor` making the decision that it was trained for."""
        if actor.feature_set in DECISIONS:
            return replace(self, lasting={**self.lasting, actor.feature_set: actor})
        return replace(actor, lasting=self.lasting)

    def with_constant(self, action: float) -> "Model":
        """This model, with `action` for every lasting decision. A control for benchmarks."""
        bias = np.arctanh([action * (1 - 1e-6)]).astype(np.float32)
        lasting = {
            name: Model(name, ((np.zeros((1, len(names)), np.float32), bias),))
            for name, names in DECISIONS.items()
        }
        return replace(self, lasting=lasting)

    def save(self, path: Path) -> None:
        """Write it whole or not at all: a daemon may reload it at any moment."""
        actors = {"": self} | {f"{name}.": actor for name, actor in self.lasting.items()}
        tensors = {
            f"{prefix}{index}.{name}": np.ascontiguousarray(values, np.float32)
            for prefix, actor in actors.items()
            for index, layer in enumerate(actor.layers)
            for name, values in zip(("weight", "bias"), layer, strict=True)
        }
        header = {"format": FORMAT_VERSION if self.lasting else 1, **_header(self)}
        if self.lasting:
            header["lasting"] = {name: _header(actor) for name, actor in self.lasting.items()}
        write_whole(path, save(tensors, {"evrm": json.dumps(header)}))


def _header(actor: Model) -> dict[str, Any]:
    names = _FEATURE_NAMES[actor.feature_set]
    return {"features": names, "checksum": _checksum(actor.layers), "about": actor.about}


def _checksum(layers: tuple[tuple[Array, Array], ...]) -> int:
    return zlib.crc32(b"".join(part.astype("<f4").tobytes() for layer in layers for part in layer))


def write_whole(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise EvrmError(f"cannot write {path}: {error.strerror}; choose another path") from error
    finally:
        if partial.is_file():
            partial.unlink()


def model_path(name: Path | str | None = None) -> Path:
    """A file, or else the shipped model of that name."""
    shipped = shipped_models()
    path = Path(name or SHIPPED_MODEL)
    return shipped[str(path)] if str(path) in shipped and not path.is_file() else path


def load_model(path: Path | str | None = None) -> Model:
    """The model in `path`, by default the shipped one. Raises ModelError if it is not usable."""
    path = model_path(path)
    try:
        return _read(path)
    except ModelError as error:
        cause = str(error)
    except OSError as error:
        cause = f"cannot be read ({error.strerror or error})"
    except (SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        cause = "is damaged, or not an EVRM model"
    raise ModelError(
        f"the model {printable(str(path))} {cause}; make one with `evrm train`, "
        "or leave --model out to use the shipped one"
    )


def _read(path: Path) -> Model:
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise ModelError(f"is over the limit of {MAX_MODEL_BYTES // 2**20} MiB")
    if not path.is_file():
        raise ModelError("is not a file")
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["evrm"])
        if (version := int(header["format"])) not in range(1, FORMAT_VERSION + 1):
            raise ModelError(f"has format {version}, and this EVRM reads up to {FORMAT_VERSION}")
        tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    lasting = {
        name: _actor(each, tensors, f"{name}.", [name] if name in DECISIONS else [])
        for name, each in header.get("lasting", {}).items()
    }
    return replace(_actor(header, tensors, "", list(FEATURE_SETS)), lasting=lasting)


def _actor(
    header: dict[str, Any], tensors: dict[str, Array], prefix: str, feature_sets: list[str]
) -> Model:
    count = sum(
        name.removeprefix(prefix)[0].isdigit() for name in tensors if name.startswith(prefix)
    )
    layers = tuple(
        (tensors[f"{prefix}{index}.weight"], tensors[f"{prefix}{index}.bias"])
        for index in range(count // 2)
    )
    known = {_FEATURE_NAMES[name]: name for name in feature_sets}
    if (names := tuple(header["features"])) not in known:
        raise ModelError("was trained on other features than this EVRM computes")
    width = len(names)
    for weight, bias in layers:
        if bias.ndim != 1 or weight.shape != (len(bias), width):
            raise ModelError("has layers that do not fit together")
        if not all(part.dtype == np.float32 and np.isfinite(part).all() for part in (weight, bias)):
            raise ModelError("has weights that are not finite 32-bit numbers")
        width = len(bias)
    if width != 1 and (prefix or width != 1 + FEATURE_SETS[known[names]].amounts):
        raise ModelError("has layers that do not fit together")
    if header["checksum"] != _checksum(layers):
        raise ModelError("is damaged: its weights do not match their checksum")
    return Model(known[names], layers, dict(header["about"]))
