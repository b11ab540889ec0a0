"""The report's page, in a headless browser."""

import io
import itertools
import re
import time
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import flowengine as fe
from flowengine.testing import SimulatedDevice
from tests.schedulers.test_inspect import HOSTILE, hostile_graph, program
from tests.schedulers.test_plans import reshape_by_input
from tests.support.applications import application, in_virtual_time
from tests.support.controls import ROWS, branching, looping
from tests.support.nets import Net, chain
from tests.support.virtual import DIAMOND, X, dag, drain, line

FRAME = "new Promise(requestAnimationFrame)"
# Notes each text that is drawn on a canvas, since it was last cleared.
NOTE_TEXTS = """{
  const fillText = CanvasRenderingContext2D.prototype.fillText;
  const scale = CanvasRenderingContext2D.prototype.scale;
  CanvasRenderingContext2D.prototype.scale = function (...rest) {
    this.canvas.texts = [];
    scale.apply(this, rest);
  };
  CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
    this.canvas.texts.push(text);
    fillText.call(this, text, ...rest);
  };
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=offline)


@contextmanager
def opened(browser, path, width=1400, height=1200, **options):
    """Fails if the page logs anything, or asks for anything but itself."""
    page, events = browser.new_page(viewport={"width": width, "height": height}, **options), []
    page.add_init_script(NOTE_TEXTS)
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

        in_virtual_time(run)
        return tmp_path / "report.html"

    return write


@pytest.fixture
def shown(browser, tmp_path):
    """Opens the report on a trace."""

    def show(trace, plan=None, **options):
        fe.write_report(tmp_path / "report.html", plan, trace)
        return opened(browser, tmp_path / "report.html", **options)

    return show


@pytest.fixture(scope="module")
def busy():
    """Three models, with drops, waits and the user's spans."""
    return application(detect=30, cameras=4, voice=True, decode=2)


@pytest.fixture
def diamond(browser, report):
    seconds = {"stem": 1, "left": 4, "right": 3, "join": 2}
    pins = {"right": "gpu", "[!r]*": "cpu"}
    with opened(browser, report(dag(DIAMOND), lambda w: seconds[w.name], pins=pins)) as page:
        yield page


def names(page):
    return page.locator("td.name").all_inner_texts()


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def drawn(page):
    return page.evaluate("document.querySelector('#timeline').texts")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_an_overloaded_pipeline(shown, busy):
    with shown(busy) as page:
        seconds = [item.end - item.read for item in busy.items if item.outcome == "done"]
        dropped, figures = len(busy.items) - len(seconds), texts(page, "#figures div")
        assert figures[0] == f"{1e3 * np.median(seconds):.0f} ms median latency"
        assert figures[2] == f"{1e3 * max(seconds):.0f} ms longest"
        assert figures[3] == f"{dropped / 120:.0%} dropped: {dropped} of 120"
        assert texts(page, ".verdict h2")[0] == "Overloaded: more work arrives than npu can do"
        assert "More in flight would only lengthen the queue" in page.inner_text(".verdict")
        assert texts(page, "#model option") == ["detector", "classifier", "voice"]
        page.select_option("#model", "classifier")
        assert names(page) == ["classify0"]
        page.click("#groups tr:has-text('voice')")
        assert "from the call to the result" in page.inner_text("#figures-caption")


def test_a_pipeline_held_up_by_its_own_python(shown):
    with shown(application(decode=150)) as page:
        assert texts(page, ".verdict h2") == ["Held up by your own Python: “decode”"]
        page.fill("#find-subject", "CAM0/0")
        press(page, "Enter")
        assert page.inner_text("#breakdown h3").startswith("Item 0 “cam0/0” took 162 ms")
        assert texts(page, "#breakdown .kinds span") == ["computing 12 ms", "your code 150 ms"]
        assert texts(page, "#breakdown li")[0] == "150 ms 93% in your code “decode”"
        assert {"your code", "decode cam0/0"} <= set(drawn(page))


def test_a_pipeline_held_up_by_another_model(shown):
    with shown(application(hog=80, frames=10)) as page:
        assert texts(page, ".verdict h2")[0] == "Held up by another model: indexer"
        page.click("#subjects [title^='Item 0 ']")
        assert "waiting for npu, behind indexer" in texts(page, "#breakdown li")[0]
        assert {"waiting for npu", "#1 cam0/0", "#0 hog0"} <= set(drawn(page))
        page.click("#breakdown button:has-text('#0 (indexer, priority 0)')")
        assert page.inner_text("#breakdown h3").startswith("Request 0 took 80 ms")


def test_a_trace_with_no_stream_shows_its_requests(shown):
    async def run():
        async with fe.AsyncEngine([SimulatedDevice("npu", seconds=1)]) as engine:
            model = await engine.load(line(2), name="chain")
            with engine.trace() as trace:
                await model.run(X, tag="hello")
        return trace

    with shown(in_virtual_time(run)) as page:
        assert texts(page, "#figures div")[0] == "2 s median latency"
        assert "shares are predictions" in page.inner_text("#sentences")
        page.click("#latency")
        assert page.inner_text("#breakdown h3").startswith("Request 0 “hello” took 2 s")
        assert texts(page, "#breakdown li") == ["2 s 100% computing chain on npu"]


@pytest.mark.parametrize("source, node", [(branching, "choice"), (looping, "loop")])
def test_an_if_or_a_loop_that_the_host_runs(shown, source, node):
    seconds = {"heavy": 50, "light": 20, "first": 100, "other": 500}

    async def run():
        npu = SimulatedDevice(
            "npu", seconds=lambda w: seconds.get(w.name, 1), supports=lambda w: w.name != "odd"
        )
        async with fe.AsyncEngine([npu]) as engine:
            model = await engine.load(source(), name="m")
            with engine.trace(per_workload=True) as trace:
                await model.run(ROWS)
        return trace

    trace = in_virtual_time(run)
    times = [(s.name, s.end - s.start) for s in trace.spans if s.kind == "compute"]
    share = sum(s for name, s in times if name == "heavy") / sum(s for _, s in times)
    with shown(trace) as page:
        slowest, fallback = texts(page, "#sentences li")[-2:]
        assert "measured time" in slowest and f"is heavy, in {node}, with {share:.0%}." in slowest
        assert fallback.endswith(
            "fell back to reference, since npu has no support for softmax: odd."
        )
        assert {"heavy", "odd", "light"} <= set(texts(page, "td.name.inner"))
        assert texts(page, "#table tr:has(.badge) .name") == ["odd"]
        assert page.locator("#graph .fallback.inner title").all_text_contents() == ["odd"]
        page.click("#graph .fallback")
        assert page.inner_text("#selection").startswith("odd falls back to reference: npu has no")
        assert " kB on " in page.inner_text("#arena-total")
        assert f"in a body of {node}" in page.inner_text("#arenas")


def test_an_inlined_loop(shown, cpu):
    model = cpu.load(looping())
    with cpu.trace(per_workload=True) as trace:
        model.run(ROWS)
    times = {}
    for span in trace.spans:
        times[span.name] = times.get(span.name, 0) + span.end - span.start
    with shown(trace) as page:
        assert f"slowest workload is {max(times, key=times.get)}" in page.inner_text("#sentences")
        assert names(page) == ["first", "loop", "heavy", "odd", "light"]
        assert page.locator("#graph .inner").count() == 3
    with shown(None, model.plan()) as page:
        assert "loop (with its bodies, whose slowest is" in page.inner_text("#sentences")


def test_the_peak_of_memory_is_marked_with_its_tensors(browser, report):
    edges = {"a": [], "b": ["a"], "c": ["a", "b"], "d": ["c"], "e": ["d"]}
    graph = dag(edges, {"a": 1600, "b": 3200, "c": 800, "d": 160})
    with opened(browser, report(graph, placement="ordered")) as page:
        labels = page.locator("#arenas text").all_text_contents()
        assert {"peak: 22.4 kB", "0 B", "20 kB", "offset in the arena"} <= set(labels)
        assert texts(page, "#arenas tr") == [
            "b float32(3200) 12.8 kB",
            "a float32(1600) 6.4 kB",
            "c float32(800) 3.2 kB",
        ]
        peak = page.locator("#arenas line.peak").bounding_box()
        last = page.locator("#arenas rect[data-workload='2']").bounding_box()
        assert last["x"] < peak["x"] < last["x"] + last["width"] / 2


def test_it_gives_utilisation_overlap_and_the_bottleneck(diamond):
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
    diamond.keyboard.down("Control")
    diamond.mouse.wheel(0, -400)
    diamond.keyboard.up("Control")
    diamond.locator("#window", has_text="Showing 5.15 s").wait_for()
    diamond.click("#zoom-all")
    assert view() == whole


def test_the_wheel_alone_scrolls_the_page(diamond):
    diamond.hover("#timeline")
    before = diamond.evaluate("scrollY")
    diamond.mouse.wheel(0, 200)
    diamond.locator("html").evaluate(
        f"async () => {{ while (scrollY <= {before}) await {FRAME}; }}"
    )
    assert diamond.inner_text("#window").startswith("Showing 28 s of 28 s")


def test_an_arrow_stays_while_any_of_it_is_in_view(diamond):
    """The first request's `right` ends at 4 s, and `join` needs it at 5 s."""
    diamond.hover("#timeline")
    assert "8 arrows" in diamond.inner_text("#window")
    box = diamond.locator("#timeline").bounding_box()
    diamond.mouse.move(box["x"] + 160 + (box["width"] - 160) * 4.5 / 28, box["y"] + 10)
    diamond.keyboard.down("Control")
    diamond.mouse.wheel(0, -1600)
    diamond.locator("#window", has_text="Showing 513 ms").wait_for()
    assert "1 arrow for" in diamond.inner_text("#window")


@pytest.mark.parametrize("where", ["#graph", "#table", "#arenas", "#timeline"])
def test_selecting_anywhere_highlights_everywhere(diamond, where):
    if where == "#timeline":
        diamond.click(where, position={"x": 260, "y": 62})
    else:
        diamond.click(f"{where} [data-workload='2']")
    assert diamond.inner_text("#selection").startswith("right runs on gpu: pinned.")
    assert diamond.locator("[data-workload].selected").count() == 3
    for panel in ("#graph", "#table", "#arenas"):
        assert diamond.get_attribute(f"{panel} .selected", "data-workload") == "2"
    assert "4 of these spans are the selected" in diamond.inner_text("#window")


def test_sorting(diamond):
    assert names(diamond) == list(DIAMOND)
    diamond.click("th:has-text('Measured')")
    assert names(diamond) == ["left", "right", "join", "stem"]
    assert diamond.locator("#table tbody tr").first.inner_text().split("\t")[4:6] == ["4 s", "4 s"]
    diamond.click("th:has-text('Measured')")
    assert names(diamond) == ["stem", "join", "right", "left"]
    diamond.click("th:has-text('Name')")
    assert names(diamond) == sorted(DIAMOND)


def test_sorting_is_natural_and_returns_to_the_top(browser, report):
    with opened(browser, report(line(40), requests=1, placement="ordered")) as page:
        page.click("#table [data-workload='39']")
        scrolled = "document.querySelector('#table').parentElement.scrollTop"
        assert page.evaluate(scrolled) > 0
        page.click("th:has-text('Name')")
        assert names(page) == [f"n{n}" for n in range(40)] and page.evaluate(scrolled) == 0


def test_the_search_finds_fused_nodes(shown, cpu):
    with shown(None, cpu.load(chain(12)[0]).plan({"x": (4, 16)})) as page:
        whole = names(page)
        [fused] = {"layer7/dense", "layer7/tanh"} - set(whole)
        page.fill("#search", fused.upper())
        assert texts(page, "td.name") == [f"{whole[7]} has {fused}"]
        assert page.locator("#graph g:not(.unmatched)").count() == 1
        press(page, "Enter")
        assert f"It does the work of {fused}" in page.inner_text("#selection")
        press(page, "Escape")
        assert names(page) == whole and page.input_value("#search") == ""


def test_shortened_names_keep_the_parts_in_which_they_differ(browser, report):
    long = [
        f"/vision_model/{side}/stages.{stage}/layers.{n}/attention/output/projection/dense/MatMul"
        for side in ("encoder", "decoder")
        for stage in (1, 2)
        for n in (1, 10, 11)
    ]
    graph = dag({name: long[n - 1 : n] for n, name in enumerate(long)})
    with opened(browser, report(graph, requests=1, placement="ordered"), width=390) as page:
        for short in (names(page), page.locator("#graph text:not(.op)").all_text_contents()):
            assert len(set(short)) == len(long) and max(map(len, short)) < 32
            assert all("10" in each for each in short[1::3])


def test_everything_works_by_keyboard(shown, busy):
    def tab_to(selector):
        for _ in range(40):
            press(page, "Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    with shown(busy) as page:
        tab_to("#groups tr")
        press(page, "ArrowDown")
        assert "requests of voice" in page.inner_text("#figures-caption")
        press(page, "ArrowUp")
        tab_to("#latency")
        press(page, "ArrowRight", "ArrowRight")
        assert page.inner_text("#breakdown h3").startswith("Item 1 ")
        tab_to("#subjects *")
        press(page, "Home", "ArrowDown")
        assert page.inner_text("#breakdown h3").startswith(texts(page, "#subjects span")[1])
        tab_to("#timeline")
        press(page, "Escape", "0", "+")
        whole = re.match(r"Showing (\d+) ms of ([\d.]+) s", page.inner_text("#window"))
        assert float(whole[1]) == pytest.approx(500 * float(whole[2]), 0.01)
        press(page, "ArrowRight")
        assert page.inner_text("#span").startswith("Your code “decode” took 2 ms, for Item")
        press(page, *["ArrowDown"] * 30, "Enter")
        assert re.match(r"Request #.* waited .* for npu, behind #", page.inner_text("#span"))
        assert not page.inner_text("#breakdown").startswith("On average")
        tab_to("#graph-panel .scroller")
        press(page, "ArrowDown", "ArrowDown")
        assert page.inner_text("#selection").startswith("detect1 runs on npu")
        tab_to("#table th:nth-child(2) button")
        press(page, "Enter", "Enter")
        assert names(page) == ["detect1", "detect0"]
        tab_to("#table tr[data-workload]")
        press(page, "ArrowDown")
        assert page.inner_text("#selection").startswith("detect0 runs on npu")
        tab_to("#arenas svg")
        press(page, "Escape", "ArrowRight")
        assert page.locator("#arenas rect.selected").count() == 1
        press(page, "/", "1")
        assert names(page) == ["detect1"]
        press(page, "Escape")
        assert len(names(page)) == 2 and not page.locator("[data-workload].selected").count()
        assert page.inner_text("#breakdown").startswith("On average") and not page.inner_text(
            "#span"
        )
        press(page, "Shift+Tab", "ArrowDown")
        assert names(page) == ["classify0"]


def test_the_dark_theme_follows_the_system_and_the_button(shown, busy):
    def is_dark(selector):
        """Whether most of it is dark. Its text must stand out from that."""
        grey = np.array(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("L"))
        assert np.abs(grey - np.median(grey)).max() > 150
        return np.median(grey) < 60

    with shown(busy, color_scheme="dark") as page:
        panels = ["header", "#latency-panel", "#timeline", "#model-panel", "#arena-panel"]
        assert all(map(is_dark, panels))
        labels = page.locator("#timeline").screenshot()
        assert np.array(Image.open(io.BytesIO(labels)).convert("L"))[:, :150].max() > 180
        page.click("#theme")
        assert not any(map(is_dark, panels))


@pytest.mark.parametrize("width", [390, 600, 768, 1024, 1200, 1440])
def test_nothing_collapses_overflows_or_is_covered(shown, busy, width):
    def boxes(selector):
        return [each.bounding_box() for each in page.locator(selector).all()]

    with shown(busy, width=width, height=800) as page:
        page.click("#subjects [role=option]")
        page.click("#table [data-workload='1'] .name")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert min(box["width"] for box in boxes("th")) > 40
        assert boxes("#table th")[1]["width"] >= 200
        assert min(box["width"] for box in boxes("canvas, .scroller, #arenas svg")) > 200
        panels = boxes("header, section, footer")
        assert all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(panels))


def test_tags_and_the_names_of_models_and_spans_stay_text(shown):
    def run():
        with fe.Engine(["cpu"]) as engine:
            model = engine.load(line(1), name=HOSTILE[0])

            def analyse(text):
                with engine.span(text + "{model}"):
                    time.sleep(0.002)
                model.run(X)

            with engine.trace() as trace:
                list(engine.stream(analyse, HOSTILE, tag=str))
        return trace

    with shown(run()) as page:
        page.fill("#find-subject", "<img")
        press(page, "Enter")
        assert f"“{HOSTILE[0]}”" in page.inner_text("#breakdown h3")
        assert f"in your code “{HOSTILE[0]}{{model}}”" in page.inner_text("#breakdown")
        assert texts(page, "#model option") == HOSTILE[:1] and not page.locator("img").count()


def test_traces_with_nothing_or_only_the_users_code(shown, cpu):
    with cpu.trace() as empty:
        pass
    with cpu.trace() as own, cpu.span("alone"):
        pass
    with cpu.trace() as modelless:
        list(cpu.stream(abs, [1, 2]))
    for trace, words in ((empty, "No run"), (own, "no whole request"), (modelless, "2 items")):
        with shown(trace) as page:
            assert words in page.inner_text("header")
            press(page, "Escape", "/")


def test_a_busy_trace_gives_a_small_page(shown, tmp_path):
    trace = application(detect=6, cameras=4, frames=150, voice=True, decode=2)
    with shown(trace) as page:
        assert page.locator("#subjects [role=option]").count() == 100
        page.fill("#find-subject", "cam3/149")
        press(page, "Enter")
        assert "“cam3/149” took" in page.inner_text("#breakdown h3")
    assert (tmp_path / "report.html").stat().st_size < 70_000 + 40 * len(trace.spans)


def test_names_stay_text(browser, report):
    with opened(browser, report(hostile_graph(), placement="ordered"), width=1560) as page:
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
