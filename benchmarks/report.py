"""How long a large report takes to write, to open, and to answer a click. It needs Chromium."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import flowengine as fe
from benchmarks.timing import timed
from flowengine import layers

WORKLOADS, REQUESTS = 1000, 100
NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write(path: Path) -> None:
    graph = fe.Graph()
    values = [graph.input("x", (16, 64))] * 3
    for _ in range(WORKLOADS):
        values.append(layers.maximum(values[-1], values[-3]))
    graph.output("y", values[-1])
    with fe.Engine(["cpu"]) as engine:
        model = engine.load(graph, optimize=False)
        with engine.trace(per_workload=True) as trace:
            list(model.stream([np.ones((16, 64), np.float32)] * REQUESTS))
        seconds = timed(partial(fe.write_report, path, model.plan(), trace))
    print(
        f"{len(trace.spans)} spans: written in {seconds:.2f} s, {path.stat().st_size / 1e6:.1f} MB"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "report.html"))
        with sync_playwright() as playwright:
            offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=offline
            )
            page = browser.new_page()
            print(f"open: {timed(partial(page.goto, path.as_uri())):.2f} s")
            page.evaluate(NEXT_FRAME)
            for name, target in {
                "zoom": "#zoom-in",
                "select": "#table [data-workload='900']",
                "sort": "th:nth-child(6)",
            }.items():
                click = f'document.querySelector("{target}").click(); {NEXT_FRAME}'
                print(f"{name}: {1e3 * timed(partial(page.evaluate, click)):.0f} ms")


if __name__ == "__main__":
    main()
