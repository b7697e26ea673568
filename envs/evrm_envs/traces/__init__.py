"""Read usage traces: public data sets, plain CSV files and EVRM's own recordings."""

import logging
from collections.abc import Callable
from pathlib import Path

from evrm.core.errors import EvrmError
from evrm.telemetry.store import stamp_in
from evrm_envs.traces import files
from evrm_envs.traces.assemble import Piece, assemble
from evrm_envs.traces.files import MAX_FILE_BYTES, MAX_TOTAL_BYTES, NotATraceError
from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.parse import parse
from evrm_envs.traces.trace import Trace

__all__ = ["MAX_FILE_BYTES", "MAX_TOTAL_BYTES", "Trace", "TraceOptions", "read_traces"]

log = logging.getLogger(__name__)


def read_traces(
    path: Path | str,
    options: TraceOptions | None = None,
    *,
    on_skip: Callable[[str], None] = log.warning,
) -> list[Trace]:
    """One trace for each instance in a file, or in all the files under a folder.

    Names are unique, and every trace has at least one known value. `on_skip` hears of each table
    and instance that was left out. Raises EvrmError for input that is wrong, ambiguous or too
    large, and if nothing is left.
    """
    path = Path(path)
    skipped: list[str] = []
    try:
        root = path if path.is_dir() else path.parent
        pieces = _read_pieces(path, options or TraceOptions(), skipped)
    except OSError as error:
        raise EvrmError(
            f"Cannot read {error.filename or path}: {error.strerror}. Give a trace file, or a "
            "folder of them, that you may read."
        ) from error
    traces = []
    for trace in assemble(pieces, root):
        if trace.usage:
            traces.append(trace)
        else:
            skipped.append(f"{trace.name} has no known value: fill in cpu, memory or network.")
    if not traces:
        hint = (
            skipped[0] if skipped else "give a folder with .csv, .tsv, .txt or .json files, or .gz."
        )
        raise EvrmError(f"No traces in {path}: {hint}")
    for reason in skipped:
        on_skip(f"Skipped: {reason}")
    return traces


def _read_pieces(path: Path, options: TraceOptions, skipped: list[str]) -> list[Piece]:
    in_folder = path.is_dir()
    paths = files.find_files(path, skipped) if in_folder else [path]
    # A daemon keeps more than can be read at once, so its files come last and newest first.
    recorded = sorted(filter(stamp_in, paths), key=lambda file: file.name, reverse=True)
    others = [file for file in paths if not stamp_in(file)]
    # Refuse before any parsing where sizes tell, and count again while unpacking.
    stated_bytes = 0
    for file in others:
        size = files.stated_size(file)
        stated_bytes += size
        files.check_sizes(file, size, stated_bytes)

    pieces: dict[Path, list[Piece]] = {}
    read_bytes = 0
    for file in others + recorded:
        try:
            data = files.read_bytes(file)
            read_bytes += len(data)
            if read_bytes > files.MAX_TOTAL_BYTES and file in recorded[1:]:
                skipped.append(
                    f"{file} and the recording before it, to stay within "
                    f"{files.MAX_TOTAL_BYTES / 2**30:g} GiB: copy those to a folder to read them."
                )
                break
            files.check_sizes(file, len(data), read_bytes)
            text = files.TextFile(file, data)
            del data
            pieces[file] = parse(text, options)
        except FileNotFoundError:
            if not (in_folder and file in recorded):  # else the daemon has just pruned it
                raise
        except NotATraceError as error:
            if not in_folder:
                raise
            skipped.append(str(error))
    return [piece for file in paths for piece in pieces.get(file, ())]
