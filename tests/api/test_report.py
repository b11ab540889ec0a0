"""The report's page, in a headless browser."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trio
import trio.testing
from playwright.sync_api import sync_playwright

import flowengine as fe
from flowengine.testing import SimulatedDevice
from tests.schedulers.test_inspect import HOSTILE, hostile_graph, program
from tests.schedulers.test_plans import reshape_by_input
from tests.support.nets import Net
from tests.support.virtual import DIAMOND, X, dag, drain


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=offline)


@contextmanager
def opened(browser, path):
    """Fails if the page logs anything, or asks for anything but itself."""
    page, events = browser.new_page(viewport={"width": 1400, "height": 1200}), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("request", lambda request: events.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert events == [path.as_uri()]


@pytest.fixture
def report(tmp_path):
    def write(graph, seconds=1, requests=4, **options):
        async def run():
            devices = [SimulatedDevice(name, seconds=seconds) for name in ("cpu", "gpu")]
            async with fe.AsyncEngine(devices) as engine:
                model = await engine.load(graph, **options)
                with engine.trace(per_workload=True) as trace:
                    await drain(model.stream([X] * requests, max_in_flight=1))
                fe.write_report(tmp_path / "report.html", model.plan(), trace, title=HOSTILE[0])

        with ThreadPoolExecutor(1) as pool:  # playwright keeps an event loop on this thread
            pool.submit(trio.run, run, clock=trio.testing.MockClock(autojump_threshold=0)).result()
        return tmp_path / "report.html"

    return write


@pytest.fixture
def diamond(browser, report):
    seconds = {"stem": 1, "left": 4, "right": 3, "join": 2}
    pins = {"right": "gpu", "[!r]*": "cpu"}
    with opened(browser, report(dag(DIAMOND), lambda w: seconds[w.name], pins=pins)) as page:
        yield page


def names(page):
    return page.locator("td.name").all_inner_texts()


def test_it_opens_with_utilisation_overlap_and_the_bottleneck(diamond):
    assert diamond.locator("#sentences li").all_inner_texts()[:2] == [
        "4 requests took 28 s. Of that time, work ran on cpu for 100% and gpu for 43%. "
        "cpu and gpu overlapped for 43%.",
        "The bottleneck is computing on cpu.",
    ]


def test_zooming_and_panning(diamond):
    def view():
        return diamond.inner_text("#window"), diamond.locator("#timeline").screenshot()

    whole = view()
    assert whole[0].startswith("Showing 28 s of 28 s")
    diamond.click("#zoom-in")
    half = view()
    assert half[0].startswith("Showing 14 s") and half[1] != whole[1]
    box = diamond.locator("#timeline").bounding_box()
    diamond.mouse.move(box["x"] + 700, box["y"] + 30)
    diamond.mouse.down()
    diamond.mouse.move(box["x"] + 500, box["y"] + 30)
    diamond.mouse.up()
    assert view()[0] == half[0] and view()[1] != half[1]
    diamond.mouse.wheel(0, -400)
    diamond.locator("#window", has_text="Showing 5.15 s").wait_for()
    diamond.click("#zoom-all")
    assert view() == whole


@pytest.mark.parametrize("where", ["#graph", "#table", "#arenas", "#timeline"])
def test_selecting_anywhere_highlights_everywhere(diamond, where):
    if where == "#timeline":
        diamond.click(where, position={"x": 310, "y": 65})
    else:
        diamond.click(f"{where} [data-workload='2']")
    assert diamond.inner_text("#selection").startswith("right runs on gpu: pinned.")
    assert diamond.locator(".selected").count() == 3
    for panel in ("#graph", "#table", "#arenas"):
        assert diamond.get_attribute(f"{panel} .selected", "data-workload") == "2"
    assert "4 of these spans are the selected" in diamond.inner_text("#window")


def test_sorting(diamond):
    assert names(diamond) == list(DIAMOND)
    diamond.click("th:has-text('Measured')")
    assert names(diamond) == ["left", "right", "join", "stem"]
    assert diamond.locator("tbody tr").first.inner_text().split("\t")[4:6] == ["4 s", "4 s"]
    diamond.click("th:has-text('Measured')")
    assert names(diamond) == ["stem", "join", "right", "left"]
    diamond.click("th:has-text('Name')")
    assert names(diamond) == sorted(DIAMOND)


def test_names_stay_text(browser, report):
    with opened(browser, report(hostile_graph(), placement="ordered")) as page:
        assert names(page) == [
            *HOSTILE[:2],
            r"\x1b[2J\u202e\n\N &amp; $data ${x} <!--",
            "__proto__",
        ]
        page.click("#graph [data-workload='0']")
        assert page.inner_text("#selection").startswith(HOSTILE[0])
        assert page.title().startswith(HOSTILE[0]) and not page.locator("img").count()


def test_plans_with_no_trace_no_workloads_or_deferred_nodes(browser, cpu, tmp_path):
    net = Net()
    empty = cpu.load(net.model(net.Identity(net.input([2])))).plan()
    for plan in (empty, cpu.load(reshape_by_input()[0]).plan({"x": (4, 6)})):
        fe.write_report(tmp_path / "report.html", plan)
        with opened(browser, tmp_path / "report.html") as page:
            assert "No run was traced" in page.inner_text("#sentences")
            assert ("reshape/shape" in names(page)) == (plan is not empty)
    with pytest.raises(fe.InputError, match="write_report takes"):
        fe.write_report(tmp_path / "report.html", empty.to_dict())


def test_a_thousand_workloads(browser, report):
    edges = {f"n{n}": [f"n{n - back}" for back in (1, 3) if n >= back] for n in range(1000)}
    with opened(browser, report(dag(edges), requests=3, placement="pipeline")) as page:
        page.click("#table [data-workload='900']")
        assert page.locator("#graph .selected").is_visible() and len(names(page)) == 1000
        assert page.evaluate("document.querySelector('#graph').parentElement.scrollTop") > 0
