"""One self-contained HTML page about a plan, and a trace of its runs."""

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

_SCRIPTS = ("page.js", "timeline.js", "graph.js", "arena.js", "table.js")


def write_report(
    path: str | os.PathLike[str], plan: Plan, trace: Trace | None = None, *, title: str = "Model"
) -> None:
    """Writes an HTML page about the plan, and about the trace if there is one.

    The page works offline. A trace made with `per_workload=True` gives it measured times.
    """
    from flowengine.report.contents import contents_of

    if not isinstance(plan, Plan) or not isinstance(trace, Trace | None):
        raise InputError("write_report takes a path, then a model's plan(), then a trace or None")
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
