"""Streams sentences through MiniLM, and finds the nearest one to each of a few queries."""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import flowengine as fe

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The kitten fell asleep in a patch of sunlight.",
    "Knead the dough, then leave it to rise for an hour.",
    "The central bank raised interest rates again.",
    "A late goal decided the cup final.",
    "The probe sent back its first pictures of Jupiter's moons.",
    "Heavy rain and strong winds are expected tonight.",
    "The compiler turns source code into machine instructions.",
    "Our train to the coast was delayed by two hours.",
]
QUERIES = [
    "How do I bake bread?",
    "Who won the football match?",
    "Will I need an umbrella?",
    "A cat is taking a nap.",
    "Exploring outer space",
]
REPORT = "report.html"
REPEATS = 50  # enough sentences to measure the throughput


def download(name: str) -> str:
    try:
        return hf_hub_download(REPOSITORY, name)
    except Exception as error:  # the hub's client passes on errors from several libraries
        sys.exit(
            f"Could not download {name} of {REPOSITORY} from huggingface.co: {error}\n"
            "To stream a local model instead, run: make demo MODEL=path/to/model.onnx"
        )


def main() -> None:
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.no_padding()  # every length runs on the same kernels, so there is no need for it
    path = download("onnx/model.onnx")

    with fe.Engine(["cpu"]) as engine:
        model = engine.load(path, fallback=False)

        def embed(text: str) -> NDArray[np.float32]:
            tokens = tokenizer.encode(text)
            inputs = {
                "input_ids": [tokens.ids],
                "attention_mask": [tokens.attention_mask],
                "token_type_ids": [tokens.type_ids],
            }
            mean = model.run(inputs)["last_hidden_state"][0].mean(axis=0)
            return mean / np.linalg.norm(mean)

        texts = (SENTENCES + QUERIES) * REPEATS
        start = time.perf_counter()
        vectors = dict(engine.stream(embed, texts))
        seconds = time.perf_counter() - start

        shapes = dict.fromkeys(model.inputs, (1, len(tokenizer.encode(SENTENCES[0]).ids)))
        model.prepare(shapes, measure=True)
        with engine.trace(per_workload=True) as trace:
            list(engine.stream(embed, SENTENCES))
        fe.write_report(REPORT, model.plan(shapes), trace, title="MiniLM")

    for query in QUERIES:
        similarity, nearest = max((vectors[query] @ vectors[text], text) for text in SENTENCES)
        print(f"{query}\n    {similarity:.2f}  {nearest}")
    print(f"\nTo see what ran when, open {REPORT}")
    print(f"Streamed {len(texts)} sentences on cpu: {len(texts) / seconds:.0f} sentences/s")


if __name__ == "__main__":
    main()
