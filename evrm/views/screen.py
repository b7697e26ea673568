"""What `evrm top` draws, from a daemon's status. Every cell is text, never markup."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal

from rich.cells import cell_len
from rich.text import Text

from evrm.core.resources import CLASSES, COMMON, NET_IN, show, show_ceiling
from evrm.core.units import printable
from evrm.views.moments import show_moment

Json = dict[str, Any]
Key = tuple[str, str]  # backend, name

HISTORY_TICKS = 60
SORTS: dict[str, Callable[[Json], Any]] = {
    "cpu": lambda i: -(i["cpu"]["usage"] or 0),
    "memory": lambda i: -(i["memory"]["usage"] or 0),
    "net": lambda i: -(i["net_in"]["usage"] or 0) - (i["net_out"]["usage"] or 0),
    "pressure": lambda i: -_pressure(i),
    "class": lambda i: CLASSES.index(i["class"]),
    "name": lambda i: i["name"],
}
_HELP = {"↑↓": "select", "s": "sort", "r": "reverse", "/": "filter", "q": "quit"}
_COLOURS: dict[str, str] = dict(zip(COMMON, ("cyan", "magenta", "green", "green"), strict=True))
_BLOCKS = "▁▂▃▄▅▆▇"  # a full block would run into the row above
_LIMITS = ("ceiling", "share")
_MOST_CHANGES = 40


@dataclass(frozen=True)
class _Column:
    group: str
    title: str
    width: int
    cell: Callable[[Json], Text]
    align: Literal["left", "right"] = "right"


class Screen:
    def __init__(self, sort: str = "cpu", pattern: str = "", daemon: bool = True) -> None:
        self.sort, self.pattern, self.daemon = sort, pattern, daemon
        self.reverse = self.typing = False
        self.trouble: str | None = None  # why the figures are old
        self.status: Json = {}
        self._history: dict[tuple[Key, str], deque[float]] = {}
        self._changes: deque[tuple[float, Json, str, str]] = deque(maxlen=_MOST_CHANGES)
        self._selected: Key | None = None

    def remember(self, key: Key, resource: str, usages: Iterable[float]) -> None:
        self._history.setdefault((key, resource), deque(maxlen=HISTORY_TICKS)).extend(usages)

    def update(self, status: Json) -> None:
        if status["time"] == self.status.get("time"):
            return
        before = {_key(instance): instance for instance in self.status.get("instances", ())}
        self.status, present = status, set(map(_key, status["instances"]))
        self._history = {key: past for key, past in self._history.items() if key[0] in present}
        for instance in status["instances"]:
            for name in COMMON:
                now, then = instance[name], before.get(_key(instance), instance)[name]
                usage = math.nan if now["usage"] is None else now["usage"]
                self.remember(_key(instance), name, [usage])
                visible = (
                    k for k in _LIMITS if show_ceiling(name, now[k]) != show_ceiling(name, then[k])
                )
                moved = next(visible, None)
                if moved and now["managed"]:
                    old, new = (show_ceiling(name, side[moved]) for side in (then, now))
                    text = f"{moved} {old} → {new}"
                    self._changes.appendleft((status["time"], instance, name, text))

    def press(self, key: str) -> bool:
        """False when it is time to quit. Named keys are words, such as "up"."""
        steps = {"up": -1, "down": 1, "page-up": -10, "page-down": 10, "home": -9999, "end": 9999}
        if not self.typing:
            key = {"k": "up", "j": "down"}.get(key, key.lower())
        if key in steps and (keys := [_key(instance) for instance in self.shown()]):
            index = keys.index(self._selected) if self._selected in keys else 0
            self._selected = keys[min(max(index + steps[key], 0), len(keys) - 1)]
        elif key == "escape":
            self.pattern, self.typing = "", False
        elif self.typing:
            self.typing = key != "enter"
            self.pattern = self.pattern[:-1] if key == "backspace" else self.pattern
            self.pattern += key if len(key) == 1 and key.isprintable() else ""
        elif key == "s":
            order = list(SORTS)
            self.sort, self.reverse = order[(order.index(self.sort) + 1) % len(order)], False
        else:
            self.reverse ^= key == "r"
            self.typing = key == "/"
            return key != "q"
        return True

    def shown(self) -> list[Json]:
        """A filter is a part of the name, or a glob over all of it."""
        pattern = self.pattern.lower()
        matching = [
            instance
            for instance in sorted(self.status["instances"], key=SORTS["name"])
            if pattern in (name := instance["name"].lower()) or fnmatchcase(name, pattern)
        ]
        return sorted(matching, key=SORTS[self.sort], reverse=self.reverse)

    def page(self, width: int) -> list[Text]:
        """Every instance, for a pipe or a single look."""
        titles, rows = self._table(self.shown(), width, whole_names=True)
        return [*self._head(width), Text(), *titles, *rows, *self._warnings()]

    def frame(self, width: int, height: int) -> list[Text]:
        """Exactly `height` lines. On a small screen the table comes before the details."""
        shown, head = self.shown(), [*self._head(width), *list(self._warnings())[:3], Text()]
        keys = [_key(instance) for instance in shown]
        chosen = keys.index(self._selected) if self._selected in keys else 0
        details = list(self._details(shown[chosen], width)) if shown else []
        room = height - len(head) - 3
        details = details if room - len(details) >= min(len(shown), 4) else []
        room = max(room - len(details), 1)
        first = min(max(chosen - room // 2, 0), max(len(shown) - room, 0))
        titles, rows = self._table(shown[first : first + room], width)
        if rows:
            rows[chosen - first] = Text.assemble(("▸", "bold"), rows[chosen - first][1:])
            rows[chosen - first].stylize("bold")
        lines = [*head, *titles, *(rows or [Text(" no instances", "dim")]), *details]
        if height - len(lines) > 3:
            lines += self._latest(set(keys), width)
        lines = [*lines, *[Text()] * height][: height - 1]
        place = f"{first + 1}-{first + len(rows)} of {len(shown)}" * (len(rows) < len(shown))
        return [_fit(line, width) for line in (*lines, self._foot(place))]

    def _head(self, width: int) -> Iterator[Text]:
        status, instances = self.status, self.status["instances"]
        mode = ("dry run", "yellow") if status["dry_run"] else ("live", "green")
        if not self.daemon:
            mode = ("preview, no daemon", "yellow")
        elif instances and all(i["on_hold"] for i in instances):
            mode = ("paused", "yellow")
        order = f"by {self.sort}" + ", reversed" * self.reverse
        title = Text.assemble(
            (" EVRM ", "bold reverse"),
            "  ",
            mode,
            printable(f"  policy {status['policy']}  {len(instances)} instances, {order}"),
        )
        clock = show_moment(status["time"], "%H:%M:%S")
        yield Text.assemble(_fit(title, width - len(clock) - 1), (clock, "dim"))
        for name, pool in status["pool"].items():
            if pool:
                used, shared = (sum(i[name][k] or 0 for i in instances) for k in ("usage", "share"))
                amounts = zip((used, shared, pool), ("used", "shared", "pool"), strict=True)
                yield Text.assemble(
                    f" {name:<8}",
                    _bar(name, used, shared, pool, width - 58),
                    *(
                        piece
                        for amount, word in amounts
                        for piece in (f" {show(name, amount):>9} ", (word, "dim"))
                    ),
                )

    def _warnings(self) -> Iterator[Text]:
        if self.trouble:
            yield Text(printable(f" ! {self.trouble}"), "bold red")
        yield from (Text(printable(f" ! {text}"), "yellow") for text in self.status["warnings"])

    def _table(
        self, instances: Sequence[Json], width: int, whole_names: bool = False
    ) -> tuple[list[Text], list[Text]]:
        longest = max([8, *(cell_len(printable(i["name"])) for i in self.status["instances"])])
        name_width = longest if whole_names else min(longest, max(width // 4, 8))
        columns = [
            _Column("", "instance", name_width, _name, "left"),
            *self._columns(width - 2 - min(name_width, width // 4)),
        ]
        groups, titles = Text(), Text(style="dim")
        for group in dict.fromkeys(column.group for column in columns if column.group):
            start = next(i for i, column in enumerate(columns) if column.group == group)
            groups.pad_right(sum(c.width + 1 for c in columns[:start]) + 1 - len(groups))
            span = sum(column.width + 1 for column in columns if column.group == group) - 1
            groups.append(
                f" {group} ".center(span - 1, "─").rjust(span), _COLOURS.get(group, "green")
            )
        for column in columns:
            titles.append(" ").append(_fit(Text(column.title), column.width, column.align))
        rows = [
            Text(" ").join([Text(), *(_fit(c.cell(i), c.width, c.align) for c in columns)])
            for i in instances
        ]
        return [groups, titles], rows

    def _columns(self, room: int) -> list[_Column]:
        """The amounts always, and the rest as far as they fit, in order of worth."""

        def amounts(name: str, size: int) -> list[_Column]:
            titles = {"usage": "use", "share": "share", "ceiling": "ceil"}
            return [_Column(name, t, size, partial(_amount, name, k)) for k, t in titles.items()]

        def history(name: str, size: int) -> list[_Column]:
            return [_Column(name, "history", size + 1, lambda i: self._spark(i, name, size))]

        def if_it_fits(columns: list[_Column]) -> list[_Column]:
            nonlocal room
            room -= sum(column.width + 1 for column in columns)
            return columns if room >= 0 else []

        cpu = [*amounts("cpu", 5), _Column("cpu", "press", 5, _cpu_pressure)]
        memory = amounts("memory", 8)
        if_it_fits(cpu + memory)
        spare, cpu_history = room, if_it_fits(history("cpu", 7))
        optional = [
            [_Column("", "class", 11, lambda i: Text(i["class"], "dim"), "left")],
            [_Column("net", r[4:], 9, partial(_amount, r, "usage")) for r in COMMON[NET_IN:]],
            history("memory", 12),
            [_Column("", " reason", max(room - 70, 40), _reason, "left")],
        ]
        room -= 8  # the history is worth this much more before anything else
        service_class, net, memory_history, reason = chosen = list(map(if_it_fits, optional))
        spare -= sum(column.width + 1 for columns in chosen for column in columns)
        cpu += cpu_history and history("cpu", min(spare - 2, HISTORY_TICKS))
        return [*service_class, *cpu, *memory, *memory_history, *net, *reason]

    def _spark(self, instance: Json, name: str, width: int) -> Text:
        """The height is the recent peak, or a twentieth of the pool, so that idle looks idle."""
        values = list(self._history.get((_key(instance), name), ()))[-width:]
        top = max([(self.status["pool"][name] or 2e6) / 20, *(v for v in values if v >= 0)])
        blocks = (_BLOCKS[round(value / top * 6)] if value >= 0 else " " for value in values)
        return Text("".join(blocks).rjust(width), _COLOURS[name])

    def _details(self, instance: Json, width: int) -> Iterator[Text]:
        yield Text()
        yield _rule("{name}: {backend}, {class}, {policy}".format_map(instance), width)
        for name in COMMON:
            figures = instance[name]
            amounts = show(name, figures["usage"])
            amounts += f" of {show(name, figures['share'])}" if figures["managed"] else ""
            lead: list[str | Text] = [f"{amounts:<21}", self._spark(instance, name, 20), " "]
            if width < 114:  # the reason matters most, and the table has the amounts
                lead = [] if figures["managed"] else [f"{amounts}; "]
            reason = (printable(figures["reason"]), "" if figures["managed"] else "dim")
            yield Text.assemble((f" {name:<8}", _COLOURS[name]), *lead, reason)
        for text in filter(None, (instance["fault"], *instance["notes"])):
            yield Text(printable(f" ! {text}"), "yellow")

    def _latest(self, keys: set[Key], width: int) -> Iterator[Text]:
        changes = [change for change in self._changes if _key(change[1]) in keys]
        name_width = min(max((cell_len(change[1]["name"]) for change in changes), default=0), 20)
        yield Text()
        yield _rule("changes that it would make" if self.status["dry_run"] else "changes", width)
        for time_s, instance, name, text in changes:
            yield Text.assemble(
                (show_moment(time_s, " %H:%M:%S "), "dim"),
                _fit(Text(printable(instance["name"])), name_width),
                (f" {name:<8}", _COLOURS[name]),
                f"{text:<27} ",
                (printable(instance[name]["reason"]), "dim"),
            )

    def _foot(self, place: str) -> Text:
        if self.typing or self.pattern:
            cursor, enter = ("█", "Enter keeps it, ") if self.typing else ("", "")
            return Text.assemble(
                printable(f" filter: {self.pattern}{cursor}"),
                (f"   {enter}Esc clears it   {place}", "dim"),
            )
        keys = (piece for key, does in _HELP.items() for piece in (f" {key} ", (f"{does} ", "dim")))
        return Text.assemble(*keys, f"  {place}")


def _key(instance: Json) -> Key:
    return instance["backend"], printable(instance["name"])


def _pressure(instance: Json) -> float:
    return float(max(instance[name]["pressure"] or 0 for name in COMMON))


def _name(instance: Json) -> Text:
    style = "red" if instance["fault"] else "yellow" if instance["on_hold"] else ""
    return Text(printable(instance["name"]), style)


def _reason(instance: Json) -> Text:
    return Text(" " + printable(instance["fault"] or instance["cpu"]["reason"]), "dim")


def _amount(name: str, key: str, instance: Json) -> Text:
    figures = instance[name]
    if key != "usage":
        text = show_ceiling(name, figures[key]) if figures[key] or key == "ceiling" else "-"
        return Text(text, "" if figures["managed"] and figures[key] else "dim")
    tight = figures["usage"] and figures["usage"] > 0.9 * (figures["ceiling"] or math.inf)
    return Text(show(name, figures["usage"]), "red" if tight else _COLOURS[name])


def _cpu_pressure(instance: Json) -> Text:
    part = instance["cpu"]["pressure"] or 0
    style = "red" if part >= 0.2 else "yellow"
    return Text(f"{part:.0%}", style) if part >= 0.005 else Text("·", "dim")


def _bar(name: str, used: float, shared: float, pool: float, width: int) -> Text:
    width = max(width, 0)
    full, claimed = (round(min(amount / pool, 1) * width) for amount in (used, max(used, shared)))
    return Text.assemble(
        ("■" * full + "□" * (claimed - full), _COLOURS[name]), ("·" * (width - claimed), "dim")
    )


def _rule(title: str, width: int) -> Text:
    return Text.assemble((" ── ", "dim"), printable(title), (" " + "─" * width, "dim"))[: width - 1]


def _fit(text: Text, width: int, align: Literal["left", "right"] = "left") -> Text:
    text = text.copy()
    text.truncate(max(width, 1), overflow="ellipsis")
    text.align(align, max(width, 1))
    return text
