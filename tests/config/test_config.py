"""Quantities, the config file and labels, as people write them."""

import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evrm.config.instance import terms_for
from evrm.config.load import load_config, parse_pool
from evrm.config.schema import Config
from evrm.core import units
from evrm.core.contracts import Instance
from evrm.core.errors import EvrmError
from evrm.core.resources import CLASSES, CPU, GIB, MEMORY, MIB, NET_IN, NET_OUT, show

EXAMPLE = Path(__file__).parents[2] / "configs/evrm.toml"
PARSERS = [units.parse_bytes, units.parse_cores, units.parse_rate, units.parse_seconds]
seeded = settings(derandomize=True, deadline=None)


@pytest.fixture(autouse=True)
def no_engines_in_the_environment(monkeypatch):
    for name in ("DOCKER_HOST", "LIBVIRT_DEFAULT_URI", "KUBECONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (units.parse_bytes, ["512m", "512MiB", "0.5G", ".5 gb", "512Mi", 536870912], 512 * MIB),
        (units.parse_cores, ["500m", "0.5", 0.5, " 0.5 cores", "5e-1"], 0.5),
        (units.parse_rate, ["100mbit", "100Mbit", "100 Mbps", "0.1Gb/s", "12.5MB/s"], 12_500_000),
        (units.parse_rate, ["1MiB/s", 1048576], MIB),
        (units.parse_seconds, ["90s", "1.5m", "90000ms", 90], 90),
    ],
)
def test_spellings(parse, texts, value):
    assert [parse(text) for text in texts] == pytest.approx([value] * len(texts))


@pytest.mark.parametrize("parse", PARSERS)
@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1e999", "1,5", "2 apples", True, [1]])
def test_nonsense_is_refused_with_an_example(parse, text):
    with pytest.raises(ValueError, match="write it like"):
        parse(text)


def test_a_rate_must_say_bits_or_bytes():
    with pytest.raises(ValueError, match="100Mbit or 12MB/s"):
        units.parse_rate("100M")


@seeded
@given(st.sampled_from(PARSERS), st.text() | st.from_regex(r"\d{1,30}\.?\d*(e\d+)?[kmg]?i?b?"))
def test_a_parser_gives_a_usable_number_or_refuses(parse, text):
    try:
        assert 0 <= parse(text) < 2**62
    except ValueError as error:
        assert "\n" not in str(error)


@seeded
@given(st.floats(1, 1e14))
def test_what_is_shown_reads_back(amount):
    assert units.parse_bytes(show("memory", amount)) == pytest.approx(amount, rel=0.006)
    assert units.parse_rate(show("net_in", amount)) == pytest.approx(amount, rel=0.006)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_example_is_the_defaults_however_it_is_saved(tmp_path, encoding, newline):
    path = tmp_path / "evrm.toml"
    path.write_text(EXAMPLE.read_text() + "# café\n", encoding=encoding, newline=newline)
    assert load_config(path) == Config()


def test_the_example_names_every_key():
    text = EXAMPLE.read_text()
    for name, value in Config():
        for key in type(value).model_fields if hasattr(value, "model_dump") else [name]:
            assert f"{key} = " in text or f"[[{key}]]" in text, key


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('polcy = "x"', "polcy is not a known key; did you mean policy?"),
        ("[pool]\nmemroy = 1", "pool.memroy is not a known key; did you mean memory?"),
        ("overcommit = true", "did you mean refinement.overcommit?"),
        ("[guard]\nobjective = 1", "it belongs at the top"),
        ("[pool]\nmemory = 512", "pool.memory: must be at least 6MiB; is the unit missing?"),
        ('[pool]\nnet = "100 megs"', "pool.net: '100 megs' is not a bandwidth"),
        ("[pool]\nmemory = 2GiB", "need quotes"),
        ('objective = "fast"', "must be 'performance', 'balanced' or 'density', not 'fast'"),
        ('[[instances]]\nmatch = "*"\ncpu = {min = 2, max = 1}', "instances[1].cpu: min is above"),
        ('[instances]\nmatch = "*"', "[[double brackets]]"),
        ("version = 2\nnew_key = 1", "version 2 is not one that this EVRM reads"),
        ("# x\n" * 300_000, "over the limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_config_gives_one_clear_line(tmp_path, text, message):
    (tmp_path / "evrm.toml").write_text(text)
    with pytest.raises(EvrmError) as raised:
        load_config(tmp_path / "evrm.toml")
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@seeded
@given(st.integers(0, 4000), st.integers(0, 40), st.binary(max_size=8))
def test_a_mangled_config_loads_or_is_refused(tmp_path_factory, at, length, junk):
    data, path = EXAMPLE.read_bytes(), tmp_path_factory.getbasetemp() / "mangled.toml"
    path.write_bytes(data[:at] + junk + data[at + length :])
    try:
        assert load_config(path).version == 1
    except EvrmError as error:
        assert str(path) in str(error)


def test_flags_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    path = tmp_path / "evrm.toml"
    path.write_text('model = "m"\npool = {cpu = 1, memory = "1G"}\ndocker.url = "unix:///file"')
    monkeypatch.setenv("DOCKER_HOST", "unix:///environment")
    config = load_config(path, {"pool": parse_pool("CPU=1500m, net=8Mbit"), "policy": None})
    assert (config.pool.cpu, config.pool.memory, config.pool.net) == (1.5, GIB, 1e6)
    assert (config.docker.url, config.model) == ("unix:///environment", tmp_path / "m")


@seeded
@given(st.text(alphabet="cpumeorynt=,.0125GiB "))
def test_any_pool_flag_loads_or_is_refused(text):
    try:
        pool = load_config(None, {"pool": parse_pool(text)}).pool
        assert pool.cpu is None or pool.cpu >= 0.01
    except EvrmError as error:
        assert str(error).startswith("--pool")


def terms(labels, /, **config):
    labels = {f"evrm.{key}": value for key, value in labels.items()}
    return terms_for(Instance("id", "web", labels), Config.model_validate(config))


def test_who_is_opted_in():
    everybody = [{"match": "*", "enable": True}]
    assert terms({}) is None
    assert terms({"cpu.max": "nonsense"}) is None
    assert terms({"enable": "True"})
    assert terms({}, manage=["w*"])
    assert terms({}, manage=["db"]) is None
    assert terms({}, instances=everybody)
    assert terms({"enable": "false"}, manage=["*"]) is None
    assert terms({"enable": "true"}, instances=[{"match": "web", "enable": False}]) is None


def test_labels_and_tables_combine():
    labels = {"enable": "1", "cpu.min": "250m", "net.max": "80mbit", "net_out.max": "8mbit"}
    found = terms(labels | {"memory.grow-only": "yes"}, instances=[{"match": "*", "startup": 9}])
    assert (found.resources[CPU].minimum, found.startup_s) == (0.25, 9)
    assert [found.resources[r].maximum for r in (NET_IN, NET_OUT, CPU)] == [1e7, 1e6, None]
    assert found.resources[MEMORY].grow_only


@seeded
@given(st.sampled_from(CLASSES), st.floats(0, 64), st.floats(0.01, 64), st.booleans())
def test_a_label_never_passes_the_config(wanted_class, least, extra, by_table):
    labels = {"enable": "true", "class": wanted_class, "cpu.min": str(least)}
    labels["cpu.max"] = str(least + extra)
    table = {"match": "*", "class": "standard", "cpu": {"min": 0.5, "max": 2}}
    caps = {"largest_min": {"cpu": 0.5}, "largest_max": {"cpu": 2}}
    found = terms(labels, **({"instances": [table]} if by_table else {"labels": caps}))
    assert found.rank == max(CLASSES.index(wanted_class), 3 if by_table else 2)
    cpu = found.resources[CPU]
    assert cpu.minimum <= 0.5
    assert cpu.minimum <= cpu.maximum <= 2


def test_no_other_label_gets_round_a_bound():
    labels = {"enable": "1", "cpu.enable": "false", "memory.grow_only": "true", "startup": "1h"}
    caps = {"largest_max": {"cpu": 1}, "largest_min": {"memory": "1G"}}
    found = terms(labels, labels=caps)
    cpu, memory = found.resources[CPU], found.resources[MEMORY]
    assert (cpu.enable, cpu.maximum, memory.grow_only, found.startup_s) == (True, 1, False, 120)
    assert len(found.notes) == 3


KEYS = ["class", "cpu", "cpu.min", "cpu.max", "memory.max", "net.enable", "startup", "a.b.c", ""]


@seeded
@given(st.dictionaries(st.sampled_from(KEYS) | st.text(), st.text() | st.just("1") | st.just("9g")))
def test_any_labels_are_read_or_refused(labels):
    try:
        found = terms(labels | {"enable": "true"})
        assert all(math.isfinite(resource.minimum) for resource in found.resources.values())
    except EvrmError as error:
        assert str(error).startswith("label evrm.")
