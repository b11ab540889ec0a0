"""The `tune` command: its progress bar, and its report."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from flowengine.cli import files
from flowengine.devices import discovery
from flowengine.devices.opencl.device import OpenClDevice
from flowengine.devices.opencl.tuner import tune
from flowengine.importers import ModelSource
from flowengine.loading import prepare_graph
from flowengine.ops.control import all_workloads
from flowengine.ops.errors import InputError
from flowengine.options import LoadOptions, open_cache


def tune_model(
    path: str, name: str, shapes: Sequence[str], precision: str, candidates: int
) -> Iterator[str]:
    """Yields the lines of the report."""
    name = discovery.canonical_name(name)
    if not name.startswith("opencl"):
        raise InputError(f"only OpenCL devices are tuned, not {name!r}")
    with closing(OpenClDevice(name, open_cache(), discrete=False)) as device:
        options = LoadOptions("ordered", precision=precision)
        model = ModelSource(path).parse()
        arrays = files.seeded_inputs(files.tensor_inputs(model.interface.inputs), shapes, seed=0)
        case = files.case_for(model.interface, arrays)
        graph, sizes = prepare_graph(model.build(case), options, [device]).graph, case.example or {}
        device.tunings.update({})  # so that a folder that cannot be written fails at once
        yield f"Tuning {name}: {device.description}"
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task("Trying tiles", total=None)

            def advance(done: int, total: int) -> None:
                bar.update(task, completed=done, total=total)

            findings = tune(device, all_workloads(graph), sizes, candidates, advance)

    width = max((len(str(finding.product)) for finding in findings), default=0)
    for finding in findings:
        gain = f"{finding.speedup:.2f} times as fast as {finding.default}"
        verdict = "the default" if finding.best == finding.default else gain
        yield f"{finding.product!s:{width}}  {finding.best}: {verdict}"
        for tile, reason in finding.rejected.items():
            yield f"  rejected {tile}: {reason}"
    device.tunings.update({finding.product.key: str(finding.best) for finding in findings})
    yield f"Saved to {device.tunings.path}" if findings else "The model has no product to tune."
