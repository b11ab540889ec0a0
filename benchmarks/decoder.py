"""How fast SmolLM2-135M reads and writes, beside ONNX Runtime.

`token` is one generation, `prompt` the reading of 256 tokens, and `together` eight generations at
once, each on a thread of its own. We carry the keys and values in a state, and the peer has them
fed back. Each picks the likeliest token, and in float32 both must pick the same.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import flowengine as fe
from benchmarks import models, peers
from benchmarks.compare import LEAST_COSINE, paired
from benchmarks.timing import PAUSE, timed

FILES = {"float32": models.smollm2, "4bit": models.smollm2_4bit, "built": models.smollm2_built}
CARRY = {"present.*": "past_key_values.*"}
EMPTY = np.zeros((1, 3, 0, 64), np.float32)  # the batch, the heads, the tokens and the features
PROMPT = (
    "<|im_start|>user\nWrite a long story about a ferry that is lost in the fog.<|im_end|>\n"
    "<|im_start|>assistant\n"
)
TOKENS_A_TURN = 12
LONG_PROMPT = 256
GENERATIONS = 8
STAGGER = 0.003  # seconds between the starts of two generations

Step = Callable[[Sequence[int]], Any]  # reads more tokens of one text, and gives the last logits


class Decoders:
    """One file on both engines. Each of `ours` and `theirs` starts a new text."""

    def __init__(self, engine: fe.Engine, path: Path, threads: int) -> None:
        self._model = engine.load(path, carry=CARRY, fallback=False)
        self._peer = peers.onnx_runtime_at_any_shape(path, threads)
        self.prompt = Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode(PROMPT).ids

    def ours(self) -> Step:
        return self._step(partial(self._model.run, state=self._model.new_state()))

    def theirs(self) -> Step:
        cache = dict.fromkeys(self._model.carried, EMPTY)
        outputs_of = {name: name.replace("past_key_values", "present") for name in cache}

        def run(inputs: peers.Arrays) -> peers.Arrays:
            outputs = self._peer({**inputs, **cache})
            cache.update({name: outputs[output] for name, output in outputs_of.items()})
            return outputs

        return self._step(run)

    def _step(self, run: peers.ByName) -> Step:
        length = 0

        def step(tokens: Sequence[int]) -> Any:
            nonlocal length
            length += len(tokens)
            inputs = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, length), "i8")}
            if "position_ids" in self._model.inputs:
                inputs["position_ids"] = np.arange(length - len(tokens), length)[None]
            return run(inputs)["logits"][0, -1]

        return step


def generate(step: Step, prompt: Sequence[int]) -> Iterator[int]:
    """Yields the likeliest next token, without end."""
    while True:
        prompt = [int(step(prompt).argmax())]
        yield prompt[0]


def check(decoders: Decoders, is_exact: bool) -> None:
    """Both read the peer's text. With 4 bits a near tie may tip, so the logits are compared."""
    ours, theirs, tokens = decoders.ours(), decoders.theirs(), decoders.prompt
    for _ in range(2 * TOKENS_A_TURN):
        found, expected = (logits - logits.mean() for logits in (ours(tokens), theirs(tokens)))
        cosine = found @ expected / np.linalg.norm(found) / np.linalg.norm(expected)
        tokens = [int(expected.argmax())]
        if cosine < LEAST_COSINE or (is_exact and found.argmax() != tokens[0]):
            raise SystemExit(f"our logits differ from the peer's: their cosine is {cosine}")


def take_turn(tokens: Iterator[int]) -> float:
    """A token's mean time, so that occasional costs count too."""
    time.sleep(PAUSE)
    next(tokens)  # untimed: it reads the prompt, or wakes the engine's threads
    return timed(partial(list, itertools.islice(tokens, TOKENS_A_TURN))) / TOKENS_A_TURN


def one_generation(label: str, decoders: Decoders, rounds: int) -> None:
    ours, theirs = (generate(new(), decoders.prompt) for new in (decoders.ours, decoders.theirs))
    rivals = {"ONNX Runtime": partial(take_turn, theirs)}
    paired(f"a token, {label}", partial(take_turn, ours), rivals, rounds)


def long_prompt(label: str, decoders: Decoders, rounds: int) -> None:
    prompt = np.resize(decoders.prompt, LONG_PROMPT).tolist()

    def read(new: Callable[[], Step]) -> float:
        time.sleep(PAUSE)
        return timed(partial(new(), prompt))

    rivals = {"ONNX Runtime": partial(read, decoders.theirs)}
    paired(f"a prompt of {LONG_PROMPT}, {label}", partial(read, decoders.ours), rivals, rounds)


def together(label: str, decoders: Decoders, rounds: int) -> None:
    """The prompts differ in length, and the generations start one after another."""
    prompts = [decoders.prompt[: 5 + 2 * number] for number in range(GENERATIONS)]

    def turns(new: Callable[[], Step], texts: list[list[int]]) -> Callable[[], float]:
        generations = [generate(new(), prompt) for prompt in prompts]
        texts += [[next(tokens)] for tokens in generations]

        def write(number: int) -> None:
            time.sleep(number * STAGGER)
            texts[number] += itertools.islice(generations[number], 2 * TOKENS_A_TURN)

        def turn() -> float:
            time.sleep(PAUSE)
            with ThreadPoolExecutor(GENERATIONS) as pool:
                seconds = timed(lambda: list(pool.map(write, range(GENERATIONS))))
            return seconds / (GENERATIONS * 2 * TOKENS_A_TURN)

        return turn

    texts: list[list[int]] = []
    ours, alone = turns(decoders.ours, texts), generate(decoders.ours(), decoders.prompt)
    rivals = {"one alone": partial(take_turn, alone), "ONNX Runtime": turns(decoders.theirs, [])}
    for name, rival in rivals.items():
        paired(f"a token of {GENERATIONS} at once, {label}", ours, {name: rival}, rounds)
    for prompt, text in zip(prompts, texts, strict=True):
        if text != list(itertools.islice(generate(decoders.ours(), prompt), len(text))):
            raise SystemExit("a generation in company differs from the same one alone")


def main() -> None:
    parts = {"token": one_generation, "prompt": long_prompt, "together": together}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoder", description=__doc__)
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print("Task, file and threads; the rival's time over ours, and its range; times in ms")
    for name, threads in itertools.product(options.files, options.threads):
        with fe.Engine(["cpu"], threads=threads) as engine:
            decoders = Decoders(engine, FILES[name](), threads)
            check(decoders, is_exact=name == "float32")
            for part in options.parts:
                parts[part](f"{name}, {threads}", decoders, options.rounds)


if __name__ == "__main__":
    main()
