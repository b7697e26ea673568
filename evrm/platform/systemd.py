"""A systemd unit's properties, set over the system bus."""

from collections.abc import Collection, Mapping

from jeepney import DBusAddress, DBusErrorResponse, new_method_call
from jeepney.io.blocking import open_dbus_connection
from jeepney.wrappers import unwrap_msg

from evrm.core.errors import EngineError, GoneError

INFINITY = 2**64 - 1
_TIMEOUT_S = 5
_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)


def set_properties(unit: str, properties: Mapping[str, int | bytes]) -> None:
    """As `systemctl set-property --runtime`. systemd then rewrites all the unit's cgroup files.

    Raises GoneError where there is no system bus, or no such unit on it.
    """
    typed = [(name, ("t" if isinstance(v, int) else "ay", v)) for name, v in properties.items()]
    call = new_method_call(_MANAGER, "SetUnitProperties", "sba(sv)", (unit, True, typed))
    try:
        with open_dbus_connection("SYSTEM", auth_timeout=_TIMEOUT_S) as bus:
            unwrap_msg(bus.send_and_get_reply(call, timeout=_TIMEOUT_S))
    except FileNotFoundError:
        raise GoneError("there is no system bus") from None
    except DBusErrorResponse as error:
        if error.name.endswith(".NoSuchUnit"):
            raise GoneError(f"systemd has no unit {unit}") from None
        reason = error.data[0] if error.data else error.name
        raise EngineError(f"systemd refused {', '.join(properties)}: {reason}") from None
    except (OSError, ValueError) as error:
        raise EngineError(f"cannot reach systemd ({error}); check dbus.service") from None


def cpu_mask(cpus: Collection[int]) -> bytes:
    """The form that AllowedCPUs takes."""
    return sum(1 << cpu for cpu in cpus).to_bytes(max(cpus) // 8 + 1, "little")
