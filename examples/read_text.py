"""Reads the text in pictures with PP-OCR, as a streamed pipeline.

The detector finds the lines of a page, and fans out to a stream of its own for the recogniser. So
one page's lines are read while the next page is searched. Each page and each line has a size of
its own, and none compiles anything.

The two models are ch_PP-OCRv4_det_infer.onnx and ch_PP-OCRv4_rec_infer.onnx, as RapidOCR
publishes them. The text must be upright.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image, ImageOps

import flowengine as fe

Box = tuple[int, int, int, int]  # left, top, right, bottom

SHORT_SIDE, LONG_SIDE = 736, 2016  # the detector sees at least the first, and at most the second
LINE_HEIGHT = 48  # that the recogniser takes
IS_TEXT = 0.3  # the probability from which a pixel counts
GROWTH = 1.6  # the detector marks only the core of a line
THINNEST = 3  # pixels


def as_input(picture: Image.Image, width: int, height: int) -> NDArray[np.float32]:
    """Blue first, channels first, and from -1 to 1."""
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR), np.float32)
    return pixels[None, ..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1


def runs(flags: NDArray[np.bool_]) -> list[list[int]]:
    """The start and the end of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def blobs(mask: NDArray[np.bool_]) -> list[Box]:
    """The box around each connected region, found by joining runs that touch the row above."""
    spans = [(y, *run) for y, row in enumerate(mask) for run in runs(row)]
    rows = {y: list(group) for y, group in itertools.groupby(spans, lambda span: span[0])}
    regions = nx.utils.UnionFind(spans)
    for y, left, right in spans:
        touching = (above for above in rows.get(y - 1, ()) if above[1] < right and left < above[2])
        regions.union((y, left, right), *touching)
    ends = (np.array(list(region)).T for region in regions.to_sets())
    return [(left.min(), y.min(), right.max(), y.max() + 1) for y, left, right in ends]


def find_lines(detector: fe.Model, page: Image.Image) -> Iterator[Image.Image]:
    scale = min(max(SHORT_SIDE / min(page.size), 1), LONG_SIDE / max(page.size))
    width, height = (32 * max(round(side * scale / 32), 1) for side in page.size)
    [chances] = detector.run(as_input(page, width, height)).values()
    for left, top, right, bottom in sorted(blobs(chances[0, 0] > IS_TEXT), key=lambda b: b[1]):
        across, down = right - left, bottom - top
        if min(across, down) >= THINNEST:
            margin = GROWTH * across * down / (2 * (across + down))
            box = np.array([left - margin, top - margin, right + margin, bottom + margin])
            box = np.clip(box / [width, height, width, height], 0, 1) * (2 * page.size)
            yield page.crop(tuple(box.round()))


def read_line(recogniser: fe.Model, alphabet: list[str], line: Image.Image) -> str:
    width = max(round(line.width * LINE_HEIGHT / max(line.height, 1)), LINE_HEIGHT)
    [scores] = recogniser.run(as_input(line, width, LINE_HEIGHT)).values()
    return "".join(alphabet[code] for code, _ in itertools.groupby(scores[0].argmax(-1)))


def alphabet_of(path: Path) -> list[str]:
    """Code 0 separates characters, and the last code is the space."""
    notes = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    return ["", *notes["character"].splitlines(), " "]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector", type=Path)
    parser.add_argument("recogniser", type=Path)
    parser.add_argument("pictures", type=Path, nargs="+")
    options = parser.parse_args()

    with fe.Engine() as engine:
        detector = engine.load(options.detector)
        read = partial(read_line, engine.load(options.recogniser), alphabet_of(options.recogniser))

        def read_page(path: Path) -> list[str]:
            page = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
            return [text for _, text in engine.stream(read, find_lines(detector, page)) if text]

        for path, lines in engine.stream(read_page, options.pictures):
            print(f"{path}:", *lines, sep="\n  ")


if __name__ == "__main__":
    main()
