"""Kinds of resource that the product does not know: a rate and a space, on two devices each."""

from evrm.core import units
from evrm.core.resources import MIB, Kind, Resource

KINDS = {
    "turns": Kind("turns", units.COUNT, floor=0.5, step=0.1, family="motion"),
    "shelf": Kind("shelf", units.BYTES, floor=MIB, step=MIB, space=True),
}
MADE_UP = tuple(map(Resource, ("shelf:0", "shelf:1", "turns:0", "turns:1")))
SHELF_0, SHELF_1, TURNS_0, TURNS_1 = MADE_UP
