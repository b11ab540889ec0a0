"""One self-contained HTML page about a trace and its models, or about one model's plan."""

import base64
import hashlib
import json
import os
from importlib import resources
from string import Template

from flowengine.ops.errors import InputError
from flowengine.schedulers.inspection.plan import Plan
from flowengine.schedulers.saving import save_text
from flowengine.schedulers.tracing.trace import Trace

_SCRIPTS = (
    *("page.js", "names.js", "records.js"),  # which the others use
    *("summary.js", "latency.js", "breakdown.js", "timeline.js"),
    *("model.js", "graph.js", "table.js", "arena.js", "start.js"),
)


def write_report(
    path: str | os.PathLike[str],
    plan: Plan | None = None,
    trace: Trace | None = None,
    *,
    title: str | None = None,
) -> None:
    """Writes an HTML page about a trace and every model in it, about a plan, or about both.

    A model is shown at the shapes of its latest request, unless `plan` is its plan. The page works
    offline. A trace made with `per_workload=True` gives it each workload's measured time.
    """
    from flowengine.report.contents import contents_of

    if not (isinstance(plan, Plan | None) and isinstance(trace, Trace | None) and (plan or trace)):
        raise InputError(
            "write_report takes a path, and then a model's plan(), a trace, or both: "
            "write_report(path, trace=trace) or write_report(path, plan, trace)"
        )
    files = resources.files(__name__)
    script = "\n".join(files.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    # A model's names are only ever data: no tag can start here, and the page adds them as text.
    data = json.dumps(contents_of(plan, trace, title), separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    page = Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        style=files.joinpath("page.css").read_text("utf-8"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data,
    )
    save_text(path, page)
