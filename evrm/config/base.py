"""Building blocks of the config's sections."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PrivateAttr, model_validator

from evrm.core.resources import COMMON, KINDS, Resource, is_known
from evrm.core.units import parse_bytes, parse_cores, parse_rate, parse_seconds

Cores = Annotated[float, BeforeValidator(parse_cores)]
Bytes = Annotated[float, BeforeValidator(parse_bytes)]
Rate = Annotated[float, BeforeValidator(parse_rate)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class BackendSection(Section):
    """The section that is named after a backend."""

    ADDRESS: ClassVar[str | None] = "url"  # the key that says where the engine is
    VARIABLE: ClassVar[str | None] = None  # the environment variable that wins over that key

    def at(self, endpoint: str) -> Self:
        return self.model_copy(update={self.ADDRESS: endpoint} if self.ADDRESS and endpoint else {})


class ByResource(Section):
    """A table with fields for the common resources, which also takes any other by its name."""

    _others: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def parse_other(cls, resource: Resource, value: Any) -> Any:
        return resource.kind.unit.parse(value)

    @model_validator(mode="wrap")
    @classmethod
    def _take_others(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(data, dict):
            return validate(data)
        # A family's name is read as its kinds are, which share a unit.
        families = {kind.family: kind.name for kind in KINDS.values() if kind.name not in COMMON}
        others = [key for key in data if key in families or (is_known(key) and key not in COMMON)]
        table = validate({key: value for key, value in data.items() if key not in others})
        for key in others:
            resource = Resource(families.get(key, key))
            try:
                if not resource.kind.divisible:
                    raise ValueError("can only be observed; remove it")
                table._others[key] = cls.parse_other(resource, data[key])
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
        return table

    def lacking(self, layout: Sequence[Resource]) -> list[str]:
        """The keys that name nothing in `layout`."""
        return [key for key in self._others if not any(key in each.names for each in layout)]

    def given(self, resource: Resource) -> list[Any]:
        """What the table says under each of the resource's names, the most general first."""
        values = (vars(self).get(name, self._others.get(name)) for name in resource.names)
        return [value for value in values if value is not None]
