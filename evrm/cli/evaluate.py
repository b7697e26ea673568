"""`evrm eval`."""

import math
import os
from pathlib import Path
from typing import Annotated

import typer

from evrm.cli.common import Format, FormatOption, print_json, print_table
from evrm.cli.progress import progress
from evrm.cli.traces import (
    DateOrderOption,
    DecimalOption,
    RequestCpuOption,
    TimeUnitOption,
    load_traces,
)
from evrm.core.errors import EvrmError

_GENERATED_INSTANCES = 24


def evaluate(
    traces: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A file or folder; else generated load.")
    ] = None,
    model: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Else the shipped one. Repeat it for several seeds."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the curves to this .html file.")
    ] = None,
    guard: Annotated[
        bool, typer.Option("--guard", help="Give agent and rules the guard; steps up to 2 s only.")
    ] = False,
    instances: Annotated[int, typer.Option(min=1, max=1000, help="On each host.")] = 10,
    ticks: Annotated[int, typer.Option(min=8, max=10_000, help="Of generated load.")] = 900,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    jobs: Annotated[int | None, typer.Option(min=1, max=256, help="Else one a core.")] = None,
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
    time_unit: TimeUnitOption = None,
    request_cpu_ms: RequestCpuOption = 10.0,
    format: FormatOption = Format.table,
) -> None:
    """Compare the agent with the best tuned rule, in the simulator.

    Every rule is swept over its parameters and the agent over its price, with lending off.

    \b
    evrm eval
    evrm eval --traces /var/lib/evrm/recording --plot curves.html
    """
    if plot and (plot.suffix != ".html" or plot.is_dir() or not os.access(plot.parent, os.W_OK)):
        raise EvrmError(f"cannot write {plot}; give --plot an .html file in a writable folder")

    from evrm.calculator.policy.model import load_model, write_whole
    from evrm_envs.evaluation import present
    from evrm_envs.evaluation.report import report
    from evrm_envs.evaluation.sweep import Sweeper
    from evrm_envs.generate import generate
    from evrm_envs.host import Control
    from evrm_envs.replay import replay, series_of

    models = [load_model(path) for path in model] if model else [load_model()]
    if traces is None:
        workload = generate(seed, math.ceil(_GENERATED_INSTANCES / instances), instances, ticks)
    else:
        read = load_traces(traces, decimal, date_order, time_unit, request_cpu_ms)
        workload = replay(*series_of(read), seed, instances)
        if not workload.present.any():
            raise EvrmError(f"every trace in {traces} has next to no demand; give busier ones")
    if guard and workload.coarse:
        raise EvrmError(
            f"nothing is known between steps of {workload.step_s:g} s for a guard to act on; "
            "leave --guard out"
        )
    with progress() as show, Sweeper(workload, Control(guard=guard), show, jobs) as sweeper:
        agents = [sweeper.agent(each) for each in models]
        found = report(workload, sweeper.rules(), sweeper.references(), agents) | {"guard": guard}
    if format is Format.json:
        print_json(found)
    else:
        for heading, headers, rows in present.tables(found):
            print(heading)
            print_table(headers, rows)
            print()
        print("\n".join(present.notes(found)))
    if plot:
        write_whole(plot, present.page(found).encode())
