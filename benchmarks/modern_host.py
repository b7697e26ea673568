"""Churning load on the modern host's three engines at once: false faults, and what is restored.

    python -m benchmarks.modern_host --minutes 10

Each engine gets EVRM under the shipped unit, with a pool so small that quotas keep moving. Half
the time ends in a stop, and half in kill -9 and the unit's restore. It prints JSON, and exits 1
after any fault, warning or changed setting. Nothing is timed, so the machine need not be quiet.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.lab.modern import ModernHost


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10, help="of load in all (default: 10)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", metavar="DIR", help="where to put the daemons' recordings")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ModernHost(folder + "/guest") as host:
        host.sync()
        load_s = round(arguments.minutes * 60)
        command = f"python -m tests.lab.modern_churn {load_s} {arguments.seed} >/share/result"
        status, output = host.run(command, timeout_s=load_s + 1800)
        if status:
            return output
        result = json.loads((host.share / "result").read_text())
        if arguments.keep:
            host.run("cd /var/lib && cp -r --parents evrm-*/recording /share", timeout_s=120)
            for state in host.share.glob("evrm-*"):
                shutil.copytree(state, Path(arguments.keep, state.name), dirs_exist_ok=True)
    print(json.dumps(vars(arguments) | result, indent=1))
    halves = [half for engine in result.values() for half in engine.values()]
    problems = ("faults", "alarms", "broken_promises", "changed_settings")
    return any(half[key] for half in halves for key in problems)


if __name__ == "__main__":
    sys.exit(main())
