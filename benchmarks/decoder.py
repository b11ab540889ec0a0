"""How fast a language model writes, a token at a time, beside ONNX Runtime.

An ordinary Python loop feeds each run's keys and values back to the next. That cache grows with
every token, so every run has shapes that the model has not seen. Each engine writes one long text,
and they take turns. Their tokens must be the same.
"""

import argparse
import itertools
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import flowengine as fe
from benchmarks import models, peers
from benchmarks.compare import paired
from benchmarks.timing import PAUSE, timed

PROMPT = (
    "<|im_start|>user\nWrite a long story about a ferry that is lost in the fog.<|im_end|>\n"
    "<|im_start|>assistant\n"
)
TOKENS_A_TURN = 12


def empty_cache(inputs: Mapping[str, fe.TensorType]) -> dict[str, Any]:
    """Its axes are the batch, the heads, the tokens so far, and a head's features."""
    return {
        name: np.zeros((1, tensor.shape[1], 0, tensor.shape[3]), np.float32)
        for name, tensor in inputs.items()
        if name.startswith("past_key_values.")
    }


def generate(run: peers.ByName, prompt: list[int], cache: dict[str, Any]) -> Iterator[int]:
    """Yields the likeliest next token, without end."""
    new, length = prompt, len(prompt)
    while True:
        text = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(new), length)[None],
        }
        outputs = run(text | cache)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        new, length = [int(outputs["logits"][0, -1].argmax())], length + 1
        yield new[0]


def take_turn(tokens: Iterator[int], text: list[int]) -> float:
    """Adds to the text, and gives a token's mean time, so that occasional costs count too."""
    time.sleep(PAUSE)
    text.append(next(tokens))  # untimed: it reads the prompt, or wakes the engine's threads
    return timed(partial(text.extend, itertools.islice(tokens, TOKENS_A_TURN))) / TOKENS_A_TURN


def decoding(threads: int, rounds: int) -> None:
    path = models.smollm2()
    prompt = Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode(PROMPT).ids
    expected: list[int] = []
    text: list[int] = []
    with fe.Engine(["cpu"], threads=threads) as engine:
        model = engine.load(path)
        cache = empty_cache(model.inputs)
        theirs = generate(peers.onnx_runtime_at_any_shape(path, threads), prompt, cache)
        ours = generate(model.run, prompt, cache)

        def our_turn() -> float:
            """It follows the peer's turn."""
            seconds = take_turn(ours, text)
            if text != expected:
                raise SystemExit(f"our tokens differ from the peer's:\n{text}\n{expected}")
            return seconds

        rivals = {"ONNX Runtime": partial(take_turn, theirs, expected)}
        paired(f"a token of SmolLM2-135M, {threads}", our_turn, rivals, rounds)
    print(f"  the same {len(text)} tokens from both, after a prompt of {len(prompt)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoder", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print("Model and threads; ONNX Runtime's time over ours, and its range; times in ms")
    for threads in options.threads:
        decoding(threads, options.rounds)


if __name__ == "__main__":
    main()
