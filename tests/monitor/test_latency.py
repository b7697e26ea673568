"""The sources of latency, on servers of the test's own, and the window that they fill."""

import base64
import json
import math
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np
import prometheus_client
import pytest

from evrm.core.errors import EvrmError
from evrm.core.latency import LatencyTarget
from evrm.monitor.latency import fetch, sources
from evrm.monitor.latency.feeds import Feeds
from evrm.monitor.latency.window import Window
from tests.lab.base import wait_for

TARGET = LatencyTarget(0.02)


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            made.asked.append(self)
            made.answer(self)

        def send(self, body, status=200, **headers):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.asked, made.url = [], f"http://127.0.0.1:{made.server_port}"
        made.handle_error = lambda *_: None  # a client that has given up
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def polled(source, window):
    source.poll(window)
    return window.read(time.monotonic())


def test_single_requests_give_their_quantile_and_burn_rate():
    window, latencies_s = Window(TARGET), np.random.default_rng(0).lognormal(-5, 0.5, 5000)
    window.add_requests(0, latencies_s.tolist())
    reading = window.read(0.5)
    assert reading.seen_s == pytest.approx(np.percentile(latencies_s, 99), rel=0.02)
    assert reading.burn == pytest.approx((latencies_s > 0.02).mean() / 0.01)
    assert (reading.news, window.read(1.5).news) == (1, 0)
    assert "no figure has come for 10 s" in window.read(10.1).unknown


@pytest.mark.parametrize(("slow", "met"), [(1, True), (2, False)])
def test_a_target_is_met_up_to_the_last_request_that_it_allows(slow, met):
    window = Window(TARGET)
    window.add_requests(0, [0.02] * (100 - slow) + [5] * slow)
    assert (window.read(0).seen_s <= 0.02) == met


def test_too_few_requests_are_unknown_unless_many_of_them_are_slow():
    window = Window(TARGET)
    window.add_requests(0, [0.001] * 40 + [1] * 9)
    reading = window.read(0)
    assert math.isnan(reading.seen_s) and "50 in 10 s" in reading.unknown
    assert not reading.source_failed
    window = Window(TARGET)
    window.add_requests(0, [1] * 10)
    assert window.read(0).seen_s == pytest.approx(1, rel=0.03)


def test_the_recent_figure_follows_a_change_before_the_window_does():
    window = Window(TARGET)
    for second in range(8):
        window.add_requests(second, [0.1 if second < 6 else 0.001] * 300)
        reading = window.read(second)
    assert (reading.seen_s, reading.recent_s) == pytest.approx((0.1, 0.001), rel=0.03)


@pytest.fixture
def service(server):
    """It publishes a histogram with the official client."""

    def start(name="wait_seconds", buckets=(0.005, 0.01, 0.02, 0.05)):
        registry = prometheus_client.CollectorRegistry()
        server.answer = lambda asked: asked.send(prometheus_client.generate_latest(registry))
        histogram = prometheus_client.Histogram(
            name, "", ["route"], buckets=buckets, registry=registry
        )

        def serve(count, latency, route="/a"):
            for _ in range(count):
                histogram.labels(route).observe(latency)

        serve(1000, 1e9)  # its past, which must not count
        return serve

    return start


def scraper(server, query="wait_seconds"):
    target = LatencyTarget(0.02, source="metrics", url=server.url, query=query)
    source, window = sources.Histogram(target, 1), Window(target)
    source.poll(window)
    return source, window


@pytest.mark.parametrize(
    ("query", "seen_s"),
    [
        ("wait_seconds", 0.0485),
        ("wait_seconds_bucket", 0.0485),
        ('wait_seconds{route="/a"}', 0.00995),
    ],
)
def test_a_histogram_counts_what_came_since_the_last_scrape(server, service, query, seen_s):
    serve = service()
    scraping = scraper(server, query)
    serve(80, 0.007)
    serve(20, 0.03, route='/b{"} x')
    assert polled(*scraping).seen_s == pytest.approx(seen_s)


def test_a_histogram_in_milliseconds_is_known_by_its_name(server, service):
    serve = service("wait_milliseconds", (5, 10, 50))
    scraping = scraper(server, "wait_milliseconds")
    serve(100, 7)
    assert polled(*scraping).seen_s == pytest.approx(0.00995)


@pytest.mark.parametrize(("buckets", "doubted"), [((0.01, 0.025), True), ((0.01, 0.02), False)])
def test_a_bucket_that_holds_both_the_latency_and_the_target_is_said(
    server, service, buckets, doubted
):
    serve = service(buckets=buckets)
    scraping = scraper(server)
    serve(100, 0.011)
    assert bool(polled(*scraping).doubt) == doubted


@pytest.mark.parametrize(("target_s", "latency_s"), [(0.02, 1.5), (0.5, 0.3)])
def test_the_probes_that_fit_into_a_window_are_enough(target_s, latency_s):
    window = Window(LatencyTarget(target_s, source="probe"))
    window.add_requests(0, [latency_s] * int(9 / latency_s))
    assert window.read(0).seen_s == pytest.approx(latency_s, rel=0.03)


def test_a_reset_counter_is_unknown_until_new_requests_come(server, service):
    serve = service()
    scraping = scraper(server)
    serve(100, 0.001)
    assert polled(*scraping).seen_s < 0.02
    serve = service()
    assert polled(*scraping).unknown == "its counters have been reset"
    serve(100, 0.03)
    assert polled(*scraping).seen_s > 0.02


@pytest.mark.parametrize(("buckets", "known"), [((0.005, 0.01), False), ((0.01, 0.02), True)])
def test_a_latency_beyond_the_last_bucket_is_never_called_met(server, service, buckets, known):
    serve = service(buckets=buckets)
    scraping = scraper(server)
    serve(100, 3)
    reading = polled(*scraping)
    assert reading.seen_s > 0.02 if known else "add one beyond the target" in reading.unknown


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"other 1\n", "there is no histogram wait_seconds"),
        (b"\xff\xfe<html>", "there is no histogram"),
        (b'wait_seconds_bucket{le="x"} 1\n', "not in Prometheus' text format"),
        (b'wait_seconds_bucket{a="1"} 1\n', "not in Prometheus' text format"),
        (b'wait_seconds_bucket{le="1"} 1\n', "uneven or broken"),
        (
            b'wait_seconds_bucket{le="1"} NaN\nwait_seconds_bucket{le="+Inf"} 1\n',
            "uneven or broken",
        ),
    ],
)
def test_a_bad_page_of_metrics_is_named(server, body, cause):
    server.answer = lambda asked: asked.send(body)
    with pytest.raises(EvrmError, match=cause):
        scraper(server)


def test_exemplars_timestamps_and_crlf_are_read(server):
    line = 'wait_seconds_bucket{{le="{}"}} {} 1700000000 # {{trace_id="a"}} 0.004\r\n'
    server.answer = lambda asked: asked.send(
        "".join(line.format(edge, 100 * len(server.asked)) for edge in ("0.01", "+Inf")).encode()
    )
    assert polled(*scraper(server)).seen_s == pytest.approx(0.0099)


@pytest.mark.parametrize(
    ("kind", "result", "seen_s"),
    [
        ("vector", [{"value": [1, "0.012"]}, {"value": [1, "0.03"]}, {"value": [1, "NaN"]}], 0.03),
        ("scalar", [1, "0.012"], 0.012),
        ("vector", [{"value": [1, "NaN"]}], math.nan),
        ("vector", [], math.nan),
    ],
)
def test_a_query_gives_the_slowest_of_its_values(server, kind, result, seen_s):
    body = json.dumps({"status": "success", "data": {"resultType": kind, "result": result}})
    server.answer = lambda asked: asked.send(body.encode())
    target = LatencyTarget(
        0.02, source="prometheus", url=f"{server.url}/p/", query='a{b="c&d"} + 1'
    )
    reading = polled(sources.Query(target, 1), Window(target))
    assert reading.seen_s == pytest.approx(seen_s, nan_ok=True)
    asked = urlsplit(server.asked[0].path)
    assert (asked.path, parse_qs(asked.query)) == ("/p/api/v1/query", {"query": [target.query]})


def trickle(asked):
    asked.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
    for _ in range(100):
        asked.wfile.write(b"x")
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda asked: asked.send(b"", 302, Location="/elsewhere"), "redirects"),
        (lambda asked: asked.send(b"", 503), "status 503"),
        (lambda asked: asked.send(bytes(fetch.MOST_BYTES + 1)), "more than 8 MiB"),
        (lambda asked: asked.send(b"half", **{"Content-Length": 8}), "breaks its answer off"),
        (lambda asked: asked.wfile.write(b"SSH-2.0\r\n"), "does not answer in HTTP"),
        (trickle, "does not answer within 1 s"),
    ],
)
def test_a_fetch_is_bounded_and_keeps_the_password_out_of_its_errors(
    server, monkeypatch, answer, cause
):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    server.answer = answer
    with pytest.raises(EvrmError, match=cause) as raised:
        fetch.get(urlsplit(server.url.replace("//", "//me:s%40cret@") + "/?token=secret"), 1)
    assert "cret" not in str(raised.value)
    (asked,) = server.asked
    assert asked.headers["Authorization"] == f"Basic {base64.b64encode(b'me:s@cret').decode()}"


@pytest.mark.parametrize("scheme", ["http", "tcp"])
def test_a_probe_is_timed_off_the_loop_and_a_dead_one_is_unknown(server, scheme):
    server.answer = lambda asked: (time.sleep(0.03), asked.send(b"ok"))
    url = server.url.replace("http", scheme)
    target, feeds = LatencyTarget(0.02, 0.5, 1, "probe", url), Feeds()

    def read():
        return feeds.read({"a": target, "b": target}, 1)["a"]

    wait_for(lambda: read().seen_s > 0, 20, "a latency")
    assert scheme == "tcp" or read().seen_s > 0.029
    assert [thread.name for thread in threading.enumerate()].count("latency") == 1
    with pytest.raises(EvrmError, match="takes its latency from `probe`"):
        feeds.push("a", 0.001)
    server.socket.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: read().source_failed, 20, "the probe to fail")
    assert math.isnan(read().seen_s) and "cannot reach" in read().unknown
    feeds.close()
    wait_for(lambda: all(t.name != "latency" for t in threading.enumerate()), 20, "its end")
