"""Holds several conversations with SmolLM2 at once, and shows their tokens as they come.

Each conversation has a state, which keeps its keys and values from token to token and from turn to
turn. The engine runs the conversations together. Export the model first:

    pip install "optimum-onnx[onnxruntime]" tokenizers
    optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2
    python examples/chat.py smollm2/model.onnx
"""

import argparse
import time
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
import trio
from numpy.typing import NDArray
from rich.live import Live
from rich.text import Text
from tokenizers import Tokenizer

import flowengine as fe

SCRIPTS = [
    ["What is the capital of France?", "And of Italy?"],
    ["Write a haiku about fog."],
    ["My name is Ada. Say hello.", "What is my name?"],
    ["Why is the sky blue?"],
]
SYSTEM = "<|im_start|>system\nYou are a helpful assistant. Answer briefly."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"
TOP_K = 20


def sample(logits: NDArray[np.float32], temperature: float, random: np.random.Generator) -> int:
    """One of the likeliest tokens. Adding Gumbel noise to the logits samples their softmax."""
    best = np.argpartition(logits, -TOP_K)[-TOP_K:]
    return int(best[np.argmax(logits[best] + temperature * random.gumbel(size=TOP_K))])


class Conversation:
    """One chat: its state in the engine, and the tokens that the model has yet to read."""

    def __init__(self, model: fe.AsyncModel, tokenizer: Tokenizer, seed: int) -> None:
        self.model, self.tokenizer, self.state = model, tokenizer, model.new_state()
        self.random = np.random.default_rng(seed)
        self.length, self.unread = 0, tokenizer.encode(SYSTEM).ids

    async def reply(self, question: str, temperature: float, most: int) -> AsyncIterator[int]:
        self.unread += self.tokenizer.encode(TURN.format(question)).ids
        for _ in range(most):
            token = sample(await self.read(), temperature, self.random)
            if token == self.tokenizer.token_to_id(END):
                return
            self.unread = [token]
            yield token

    async def read(self) -> NDArray[np.float32]:
        """Runs the model on the unread tokens, and gives the logits of the next one."""
        end = self.length + len(self.unread)
        inputs = {
            "input_ids": np.array([self.unread]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(self.length, end)[None],
        }
        wanted = {name: inputs[name] for name in self.model.inputs}
        outputs = await self.model.run(wanted, state=self.state)
        self.length, self.unread = end, []
        return outputs["logits"][0, -1]


async def chat(path: Path, temperature: float, most: int) -> None:
    tokenizer = Tokenizer.from_file(str(path.with_name("tokenizer.json")))
    turns: list[list[tuple[str, list[int]]]] = [[] for _ in SCRIPTS]

    def transcript() -> Text:
        lines = (
            f"[{number}] {question}\n    {tokenizer.decode(answer)}"
            for number, own in enumerate(turns, 1)
            for question, answer in own
        )
        return Text("\n".join(lines))

    async def converse(model: fe.AsyncModel, number: int) -> None:
        conversation = Conversation(model, tokenizer, seed=number)
        with conversation.state:
            for question in SCRIPTS[number]:
                turns[number].append((question, answer := []))
                async for token in conversation.reply(question, temperature, most):
                    answer.append(token)

    async with fe.AsyncEngine() as engine:
        model = await engine.load(path, carry={"present.*": "past_key_values.*"})
        start = time.perf_counter()
        with Live(get_renderable=transcript):
            async with trio.open_nursery() as nursery:
                for number in range(len(SCRIPTS)):
                    nursery.start_soon(converse, model, number)
        seconds = time.perf_counter() - start
    count = sum(len(answer) for own in turns for _, answer in own)
    print(f"\n{count} tokens in {len(SCRIPTS)} conversations: {count / seconds:.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path, help="an ONNX file, with tokenizer.json beside it")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 takes the likeliest")
    parser.add_argument("--tokens", type=int, default=60, help="the most in one answer")
    options = parser.parse_args()
    trio.run(chat, options.model, options.temperature, options.tokens)


if __name__ == "__main__":
    main()
