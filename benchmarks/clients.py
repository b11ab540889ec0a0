"""Whole calls of the libraries that people use on top of ONNX Runtime, on that and on flowengine.

    make bench-clients

Each engine has a process of its own. The environment lacks onnxruntime: the process for it finds it
in the folder that FLOWENGINE_TEST_ONNXRUNTIME names, and the other only calls `install()`.
"""

import argparse
import functools
import multiprocessing
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import models, timing

Call = Callable[[], Any]

SENTENCES = [f"{each.strip()}." for each in models.PROSE.replace("\n", " ").split(".")[:-1]]
TEXTS = {"one": SENTENCES[:1], "batch": (SENTENCES * 32)[:32]}
NEW_TOKENS = 32


def minilm() -> str:
    """A folder with the model, its configuration and its tokenizer."""

    def gather(folder: Path) -> None:
        from huggingface_hub import hf_hub_download

        folder.mkdir()
        shutil.copy(models.minilm(), folder)
        for name in "config", "tokenizer", "tokenizer_config", "special_tokens_map":
            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"{name}.json"), folder)

    return str(models.cached_folder("minilm_for_clients", gather))


def sentence_transformers(texts: list[str]) -> Call:
    from sentence_transformers import SentenceTransformer

    return partial(SentenceTransformer(minilm(), backend="onnx").encode, texts)


def fastembed(texts: list[str]) -> Call:
    from fastembed import TextEmbedding

    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=minilm())
    return lambda: np.stack(list(model.embed(texts)))


def feature_extraction(texts: list[str], use_io_binding: bool = False) -> Call:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(minilm())
    model = ORTModelForFeatureExtraction.from_pretrained(minilm(), use_io_binding=use_io_binding)

    def extract() -> Any:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model(**inputs).last_hidden_state.numpy()

    return extract


def text_generation(texts: list[str], use_io_binding: bool = False) -> Call:
    """It gives the tokens, and the logits from which the last was chosen."""
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    folder = models.smollm2().parent
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=use_io_binding)

    def generate() -> Any:
        result = model.generate(
            **tokenizer(texts, padding=True, return_tensors="pt"),
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.sequences.numpy(), result.logits[-1].numpy()

    return generate


CASES: dict[str, Callable[[], Call]] = {
    **{
        f"{client.__name__}, {size}": partial(client, texts)
        for client in (sentence_transformers, fastembed, feature_extraction)
        for size, texts in TEXTS.items()
    },
    "feature_extraction, batch, bound": partial(feature_extraction, TEXTS["batch"], True),
    "text_generation, one": partial(text_generation, SENTENCES[:1]),
    "text_generation, one, bound": partial(text_generation, SENTENCES[:1], True),
    "text_generation, four": partial(text_generation, SENTENCES[:4]),
}


def process_on(engine: str) -> ProcessPoolExecutor:
    """A process in which `import onnxruntime` gives "onnxruntime" or "flowengine"."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose, (engine,))


def _choose(engine: str) -> None:
    if engine == "onnxruntime":
        sys.path.append(os.environ["FLOWENGINE_TEST_ONNXRUNTIME"])
    else:
        import flowengine.compat

        flowengine.compat.install()


@functools.lru_cache(1)
def _loaded(case: str) -> Call:
    return CASES[case]()


def result_of(case: str) -> Any:
    return _loaded(case)()


def _seconds_of(case: str) -> float:
    """A long call is timed once in each turn, so that all the cases take only a few minutes."""
    return timing.brief_turn(_loaded(case), timing.PAUSE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    arguments = parser.parse_args()
    print("| Call | ONNX Runtime | flowengine | Its time over ours | Lowest to highest round |")
    print("|---|---|---|---|---|")
    with process_on("onnxruntime") as theirs, process_on("flowengine") as ours:
        for case in (case for case in CASES if arguments.only in case):
            for process in (theirs, ours) * 2:
                process.submit(result_of, case).result()
            rounds = [
                [process.submit(_seconds_of, case).result() for process in (theirs, ours)]
                for _ in range(arguments.rounds)
            ]
            times = [
                f"{1e3 * statistics.median(each):.1f} ms" for each in zip(*rounds, strict=True)
            ]
            ratios = [their / our for their, our in rounds]
            ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {case} | {' | '.join(times)} | {ratio:.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
