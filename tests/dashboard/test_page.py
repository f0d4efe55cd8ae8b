"""The page in Chromium, served by the real app from made-up records and pings."""

import dataclasses
import shlex
from types import SimpleNamespace

import pytest
from selenium.webdriver import ActionChains, Keys

from experts.dashboard.app import make_app
from experts.dashboard.snapshot import SAMPLE_S, Hang, History, Snapshot
from experts.http import HttpServer
from tests.dashboard.swarms import GIB, listing, mixture
from tests.helpers import eventually
from tests.swarm.helpers import record

PEER, NAMESPACE = "/ip4/127.0.0.1/tcp/4000/p2p/Entry", "team one"
DASH = "\N{EN DASH}"


class Page:
    def __init__(self, browser, url, served):
        self.browser, self._url, self.served = browser, url, served

    def open(self, snapshot, query=""):
        self.served.snapshot = snapshot
        self.browser.get(f"{self._url}/{query}")
        self.wait(lambda: self.texts(".tile"))

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)

    def wait(self, condition):
        return eventually(condition, 30, 0.1)

    def shows(self, selector, *texts):
        self.wait(lambda: self.texts(selector) == list(texts))

    def click(self, selector):
        self.browser.find_element("css selector", selector).click()

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def focused(self):
        return self.run("return document.activeElement.dataset.cell ?? document.activeElement.id")

    def in_view(self, selector):
        box = self.run("return document.querySelector(arguments[0]).getBoundingClientRect()", selector)
        width, height = self.run("return [innerWidth, innerHeight]")
        return 0 <= box["top"] < box["bottom"] <= height and 0 <= box["left"] < box["right"] <= width

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 800}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


@pytest.fixture(scope="module")
def site():
    served = SimpleNamespace(snapshot=Snapshot())
    with HttpServer("127.0.0.1", 0) as http:
        http.start(make_app(lambda: served.snapshot, NAMESPACE, [PEER], True), 1)
        yield http.url, served


@pytest.fixture
def page(browser, site):
    browser.get_log("browser")
    page = Page(browser, *site)
    page.resize(1200, 700)
    yield page
    browser.get("about:blank")
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def seen(*records, **faults):
    return History().update(listing(*records), faults, 0.0)


def test_the_page_is_not_live_while_its_entry_point_is_down(page):
    page.open(dataclasses.replace(seen(record()), entry_points={PEER: False, "other": True}))
    assert page.texts("#pulse, .alert code") == ["degraded", PEER]


def test_a_split_swarm_is_not_live_and_its_served_experts_are_not_called_unserved(page):
    history, answers = History(), {"a": "", "b": ""}
    history.update(listing(record("ffn.0", "a"), record("ffn.1", "b", hostname="far")), answers, 0)
    split = history.update(listing(record("ffn.0", "a")), answers, 300)
    page.open(split)
    assert (page.texts("#pulse"), page.browser.title) == (["degraded"], "degraded · Swarm")
    assert page.texts(".alert .chip") == ["b on far"]
    assert page.texts(".replica .state") == ["serving", "unlisted"]
    assert page.texts(".unserved, .strips .level0") == []


def test_a_dead_swarm_has_no_load_and_its_data_has_an_age(page):
    history, pools = History(), listing(record(load=1.0, demand=9.0))
    for tick in range(3):
        history.update(pools, {"a": ""}, tick * SAMPLE_S)
    for tick in range(3, 20):
        dead = history.update(pools, {"a": "refused"}, tick * SAMPLE_S, "no peer answered", age_s=34)
    page.open(dead)
    assert page.texts("#pulse, #age") == ["stale", "data is 34 s old"]
    assert page.texts(".replica :is(.state, .rates b, .load .number)") == ["gone", DASH, DASH]
    assert page.texts(".tile:last-child b") == [DASH]
    lines = page.run("return [...document.querySelectorAll('.line')].map(path => path.getAttribute('d'))")
    assert lines == ["M0,0L0,0 1,0 2,0"] * 2  # three samples, and then nothing


def test_the_age_grows_while_the_dashboard_does_not_answer(page):
    with HttpServer("127.0.0.1", 0) as http:
        http.start(make_app(lambda: seen(record()), "", [PEER], False), 1)
        page.browser.get(http.url)
        page.shows("#pulse, #age", "live", "")
    page.shows("#pulse", "offline")
    page.wait(lambda: int(page.texts("#age")[0].split()[2]) >= 2)


def test_a_new_dashboard_misses_last_blocks_and_says_when_it_cannot_know(page):
    page.open(seen(*(record(f"llm.{i}", model_size=16) for i in range(8))))
    assert (page.texts(".unserved"), page.browser.title) == (["llm.8:16"], "8 unserved · Swarm")
    page.open(seen(*(record(f"llm.{i}") for i in range(8))))
    assert page.texts(".tile:nth-child(2) > :last-child") == ["no gaps seen; model size unknown"]


@pytest.mark.parametrize(
    ("identities", "words"), [("xy", "1 expert with no spare"), ("xxy", "each expert has a spare")]
)
def test_a_replica_of_another_identity_is_no_spare(page, identities, words):
    page.open(seen(*(record(id=f"s{i}", identity=one) for i, one in enumerate(identities))))
    assert page.texts(".tile:nth-child(3) > :last-child") == [words]


def test_the_empty_pages_command_joins_this_swarm(page):
    page.open(Snapshot())
    (command,) = page.texts(".empty code")
    assert shlex.split(command)[5:] == ["--peers", PEER, "--namespace", NAMESPACE, "--secret-file", "FILE"]


def test_the_title_counts_in_a_background_tab(page):
    page.open(seen(record()))
    page.browser.minimize_window()
    try:
        page.wait(lambda: page.run("return document.hidden"))
        page.served.snapshot = seen(record(model_size=3))
        page.wait(lambda: page.browser.title == "2 unserved · Swarm")
        assert page.run("return document.hidden")
    finally:
        page.browser.maximize_window()
    page.shows(".unserved", "ffn.1:3")


def test_bad_replicas_and_full_memory_are_named_and_lead_to_their_rows(page):
    memory = {"memory_bytes": 80 * GIB, "memory_used_bytes": 76 * GIB}
    bad = record("ffn.1", "b", hostname="two", state="left out", note="it gave NaN", **memory)
    page.open(seen(record(hostname="one"), record("ffn.1", hostname="one"), bad, a=Hang("late")))
    assert [" ".join(text.split()) for text in page.texts(".alert")][1:] == [
        "Its device hangs a on one",
        "Left out for giving NaN or inf ffn.1 on two",
        "Memory is nearly full b on two",
    ]
    assert page.texts(".server .memory") == [DASH, "76.0 of 80.0 GiB"]
    page.click('.alert [data-pool="ffn.1"]')
    page.shows(".picked .left-out .note", "it gave NaN")
    page.click('.alert [data-find="b"]')
    page.shows(".server .host, .found .chip, .picked", "ffn.1", "two")


def test_focus_stays_on_its_expert_when_others_appear_before_it(page):
    page.open(seen(*(record(f"moe.5.{i}") for i in range(2))))
    page.click('[data-cell="moe.5.1"]')
    page.served.snapshot = seen(*(record(f"moe.{layer}.{i}") for layer in (4, 5) for i in range(2)))
    page.shows(".layer", "4", "5")
    assert page.focused() == "moe.5.1"


def test_a_link_to_an_unknown_pool_says_so(page):
    page.open(seen(record()), "?pool=%3Cu%3E%22")
    assert page.texts(".alert code") == ['<u>"']
    page.click("[data-back]")
    assert page.texts(".alert") == []


def test_48_layers_of_128_experts_by_link_keys_search_and_on_a_phone(page):
    """One test, since each page of this size costs a second."""
    page.open(seen(*mixture(range(47))), "?pool=moe.30.77")
    assert page.texts(".picked h3") == ["moe.30.77"]
    assert page.in_view(".picked")

    page.press(Keys.ESCAPE)
    assert (page.texts(".picked"), page.focused()) == ([], "moe.30.77")
    assert "pool" not in page.browser.current_url
    page.press(Keys.DOWN, Keys.DOWN, Keys.UP, Keys.LEFT, Keys.LEFT, Keys.RIGHT, Keys.ENTER)
    page.shows(".picked h3", "moe.31.76")
    assert (page.focused(), page.browser.current_url.partition("?")[2]) == ("moe.31.76", "pool=moe.31.76")

    assert page.texts(".unserved") == ["moe.47.0:128"]
    page.click(".unserved")
    page.shows(".picked :is(h3, .bad)", "moe.47.0", "nobody serves it")
    page.browser.back()
    page.shows(".picked h3", "moe.31.76")

    page.press(Keys.ESCAPE, "/")
    assert page.focused() == "search"
    page.browser.execute_cdp_cmd("Input.insertText", {"text": "NODE-3"})
    assert page.texts(".found b, h3, .server .host") == ["752 experts found", "moe.0.48:64, ...", "node-3"]
    page.press(Keys.ESCAPE)
    assert page.texts(".found, .faded") == []

    page.resize(360, 700)
    page.browser.execute_cdp_cmd("Input.insertText", {"text": "12.5"})
    page.press(Keys.ENTER)
    page.shows(".picked h3", "moe.12.5")
    assert page.texts(".picked :is(.who span, .rates b)") == ["s0 · 127.0.0.1:4000 · cuda", "2"]
    assert page.in_view(".picked .who span") and page.in_view(".picked .rates")
    assert page.run("return document.documentElement.scrollWidth") == 360
