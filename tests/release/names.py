"""The names that other programs can depend on, one to a line, as the running code has them."""

import dataclasses
import inspect
import json
import pkgutil
import re
import urllib.request

from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from evrm.backends import SPECS
from evrm.cli import app
from evrm.config.schema import Config
from tests.engines.harness import start, until
from tests.lab.base import run
from tests.lab.daemon import EVRM
from tests.lab.workloads import OPT_IN

PYTHON = [
    *("evrm:Calculator", "evrm:Calculator.decide", "evrm:Reading", "evrm:Allocation"),
    *("evrm_envs.gym:HostEnv", "evrm_envs.gym:RowsEnv"),
    *("evrm_envs.traces:read_traces", "evrm_envs.traces:TraceOptions"),
    *("evrm_envs.traces:Trace", "evrm_envs.traces:Trace.on_grid"),
]


def flags(*words):
    """Commands, flags, their choices and their environment variables, as the help gives them."""
    path = " ".join(("evrm", *words))
    yield path
    text = CliRunner().invoke(app, [*words, "--help"]).output.partition("\nOptions:")[2]
    options, _, commands = text.partition("\nCommands:")
    for option in re.split(r"\n  (?=-)", options)[1:]:
        usage = re.split(r"\s\s+", option)[0]
        choices = [
            c for group in re.findall(r"[\w-]+(?:\|[\w-]+)+", usage) for c in group.split("|")
        ]
        variables = [f"${name}" for name in re.findall(r"env\s+var:\s+(\w+)", option)]
        for flag in re.findall(r"(?<!\S)--?[\w-]+", usage):
            yield f"{path} {flag}"
            yield from (f"{path} {flag} {each}" for each in choices + variables)
    for name in re.findall(r"^  (\S+)", commands, re.MULTILINE):
        yield from flags(*words, name)


def config_keys():
    schema = Config.model_json_schema()

    def below(node, path):
        if "$ref" in node:
            yield from below(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        yield from (f"{path} = {value}" for value in node.get("enum", ()))
        for key, child in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from below(child, f"{path}.{key}")
        for child in (*node.get("anyOf", ()), node.get("items")):
            yield from below(child, path) if child else ()

    backends = Config(backends=list(SPECS)).backends
    return [*below(schema, "config"), *(f"config.backends = {name}" for name in backends)]


def python_arguments():
    """An argument that may be given by position has to keep that position."""
    for name in PYTHON:
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        for position, parameter in enumerate(parameters):
            yield f"{name} {parameter.name}"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name} {parameter.name} at {position}"
            if isinstance(parameter.default, str | int | float | None):
                yield f"{name} {parameter.name}={parameter.default!r}"
        if dataclasses.is_dataclass(kind := pkgutil.resolve_name(name)):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))


def json_keys(value, path):
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}"
            yield from json_keys(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from json_keys(child, f"{path}[]")


def keys_without_a_host(fixtures):
    commands = {
        "demo": ["--minutes", "1"],
        "eval": ["--ticks", "8", "--jobs", "1"],
        "traces": [fixtures / "recording"],
        "report": [fixtures / "recording"],
        "bench list": [],
    }
    for name, arguments in commands.items():
        done = run([*EVRM, *name.split(), *arguments, "--format", "json"])
        yield from json_keys(json.loads(done.stdout), name)


def keys_and_metrics_of_a_daemon(lab, directory, ticks=12):
    """Leaves the daemon's recording in `directory`, under `state`."""
    lab.run("hog", "while :; do :; done", labels=OPT_IN, nano_cpus=10**8, mem_limit="64m")
    lab.run("idle", labels=OPT_IN | {"evrm.class": "latency"}, mem_limit="64m")
    arguments = ("--pool", "cpu=0.5,memory=1GiB,net=100Mbit", "--listen", "9477")
    with start(lab, directory, *arguments) as daemon:
        until(lambda: daemon.status()["ticks"] >= ticks, f"{ticks} ticks", 30 + 2 * ticks)
        for command in ("status", "top --once", "explain hog", "doctor"):
            done = daemon.cli(*command.split(), "--format", "json")
            yield from json_keys(json.loads(done.stdout), command.split()[0])
        with lab.namespace.entered():
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            text = direct.open("http://127.0.0.1:9477/metrics").read().decode()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                yield f"{sample.name} {family.type}"
                yield from (f"{sample.name} {{{label}}}" for label in sample.labels)
        daemon.kill()
        yield from json_keys(
            json.loads(daemon.cli("restore", "--format", "json").stdout), "restore"
        )
