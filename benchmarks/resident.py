"""The memory that a process holds once SmolLM2-135M has written 100 tokens, beside ONNX Runtime's.

Each figure is from a process of its own, on two threads: one with an empty cache, one with the
cache that it left, and the peer.
"""

import argparse
import tempfile

from benchmarks.decoder import CARRY, FILES
from benchmarks.startup import launch, megabytes

_OURS = f"""
import functools, sys, flowengine
model = flowengine.Engine(["cpu"], threads=2).load(sys.argv[1], carry={CARRY})
names, run = list(model.inputs), functools.partial(model.run, state=model.new_state())
"""
_THEIRS = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
names, results = ([x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs()))
cache = {name: numpy.zeros((1, 3, 0, 64), "f") for name in names if name.startswith("past")}

def run(inputs):
    outputs = dict(zip(results, session.run(None, inputs | cache)))
    cache.update({name: outputs[name.replace("past_key_values", "present")] for name in cache})
    return outputs
"""
_GENERATE = """
import threading, numpy
tokens, length = list(range(100, 120)), 0
for _ in range(100):
    length += len(tokens)
    inputs = {"input_ids": numpy.array([tokens]), "attention_mask": numpy.ones((1, length), "i8")}
    if "position_ids" in names:
        inputs["position_ids"] = numpy.arange(length - len(tokens), length)[None]
    tokens = [int(run(inputs)["logits"][0, -1].argmax())]
    # Writing the entry drops the weights' pages, so the tokens that bring them back come after it.
    for thread in threading.enumerate():
        if thread.name == "flowengine-cache":
            thread.join()
"""


def resident(script: str, caches: str, path: str) -> float:
    with launch(script + _GENERATE, caches, path) as process:
        return megabytes(process, "status", "VmRSS")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resident", description=__doc__)
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    for name in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as caches:
            path = str(FILES[name]())
            cold, warm, peer = (resident(each, caches, path) for each in (_OURS, _OURS, _THEIRS))
        print(
            f"{name}, MB: from the cache {warm:.0f}, compiling {cold:.0f}, ONNX Runtime {peer:.0f}"
        )


if __name__ == "__main__":
    main()
