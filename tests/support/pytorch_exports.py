"""Exports small modules into a folder, each with inputs and PyTorch's own results.

It runs as a process of its own, so that the tests' process never imports torch.
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn


class Squeezed(nn.Module):
    def __init__(self, *axes):
        super().__init__()
        self.linear, self.axes = nn.Linear(3, 1), axes

    def forward(self, x):
        return self.linear(x).squeeze(*self.axes)


class Repeated(nn.Module):
    def forward(self, x, counts):
        return torch.repeat_interleave(x, counts, dim=0)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        states, state = [], torch.zeros(3)
        for step in range(x.shape[0]):
            state = torch.tanh(self.linear(x[step]) + state)
            states.append(state)
        return torch.stack(states)


class Attending(nn.Module):
    """Causal attention with rotary positions, in which four heads share two of keys."""

    def __init__(self):
        super().__init__()
        self.queries, self.keys, self.values = (nn.Linear(3, 8 * n) for n in (4, 2, 2))

    def forward(self, x):
        length = x.shape[0]
        angles = torch.arange(length)[:, None] * torch.linspace(0.1, 1, 8)

        def heads(linear):
            return linear(x).view(1, length, -1, 8).transpose(1, 2)

        def turned(y):
            return y * angles.cos() + torch.cat((-y[..., 4:], y[..., :4]), -1) * angles.sin()

        def repeated(y):
            return y[:, :, None].expand(1, 2, 2, length, 8).reshape(1, 4, length, 8)

        q, k, v = turned(heads(self.queries)), turned(heads(self.keys)), heads(self.values)
        return nn.functional.scaled_dot_product_attention(
            q, repeated(k), repeated(v), is_causal=True
        )


def cases(is_dynamo):
    rows = [(torch.randn(count, 3),) for count in (2, 1, 5)]
    bags = [([1, 2, 4, 5, 4, 3, 2, 9], [0, 3, 3, 6]), ([1, 2, 4], [0, 1])]
    bags = [tuple(map(torch.tensor, pair)) for pair in bags]
    yield "squeeze", Squeezed(), rows
    yield "attention", Attending(), rows
    yield "sum", nn.EmbeddingBag(10, 4, mode="sum"), bags
    yield "mean", nn.EmbeddingBag(10, 4), bags
    if is_dynamo:
        yield "max", nn.EmbeddingBag(10, 4, mode="max"), bags
        yield "padded", nn.EmbeddingBag(10, 4, padding_idx=2), bags
    else:
        yield "squeeze_first", Squeezed(0), rows
        counts = [[2, 1], [3], [1, 0, 2, 1, 1]]
        yield (
            "repeat",
            Repeated(),
            [(x, torch.tensor(n)) for [x], n in zip(rows, counts, strict=True)],
        )
        yield "recurrence", torch.jit.script(Recurrence()), rows


@torch.no_grad()
def main(exporter, folder):
    torch.manual_seed(0)
    is_dynamo = exporter == "dynamo"
    for name, module, runs in cases(is_dynamo):
        names, path = ["a", "b"][: len(runs[0])], Path(folder, f"{name}.onnx")
        options = {"input_names": names, "output_names": ["y"], "dynamo": is_dynamo}
        if is_dynamo:
            options["dynamic_shapes"] = [{0: torch.export.Dim.DYNAMIC}] * len(names)
        else:
            options["dynamic_axes"] = {each: {0: "n"} for each in names}
        torch.onnx.export(module.eval(), runs[0], path, **options)
        feeds = ({n: x.numpy() for n, x in zip(names, run, strict=True)} for run in runs)
        results = (module(*run).numpy() for run in runs)
        path.with_suffix(".runs").write_bytes(pickle.dumps(list(zip(feeds, results, strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
