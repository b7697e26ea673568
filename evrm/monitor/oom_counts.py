"""OOM kills in cgroup v2 folders that have since been removed, as a failed unit's is at once."""

from pathlib import Path

from evrm.platform.cgroup import oom_kills_in

Folder = tuple[Path, int]  # with its inode, which tells it from a later one of that name


class OomCounts:
    """A parent counts its children's kills too. What no living child explains was a dead one's."""

    def __init__(self) -> None:
        self._parents: dict[Path, int] = {}
        self._children: dict[Folder, int] = {}
        self._just_hit: set[Folder] = set()  # they may have been on their way out

    def ended(self, present: set[Folder]) -> set[Folder]:
        """Those that have gone since the last call, if a kill is left over for each of them."""
        before, killed = self._children, self._just_hit - present
        self._just_hit = set()
        self._children = {child: before.get(child, 0) for child in present}
        parents = {path.parent: 0 for path, _ in (*present, *before)}
        for parent in parents:
            parents[parent] = oom_kills_in(parent)
            unexplained = parents[parent] - self._parents.get(parent, 0)
            if unexplained <= 0:
                continue
            for child in [child for child in present if child[0].parent == parent]:
                count = oom_kills_in(child[0])
                unexplained -= count - self._children[child]
                if count > before.get(child, count):
                    self._just_hit.add(child)
                self._children[child] = count
            gone = [child for child in before.keys() - present if child[0].parent == parent]
            killed.update(gone if unexplained >= len(gone) else ())
        self._parents = parents
        return killed
