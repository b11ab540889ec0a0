"""Matches labels with an output's classes, and lists the best classes by name.

One stray line shifts every name after it, and the count alone does not show that: a model or a file
may have an extra background class first, and a blank line may hold a class's place. So a text file
is read in each plausible way. The readings that fit the output must agree, or it is refused.
"""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowengine.cli.label_files import Labels
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, TensorType

_TOP_CLASSES = 5

# Lines that may be no labels. A blank may also be an empty row of a spreadsheet, or invisible.
_BLANK = re.compile(r"""|[\s,;]{2,}|""|[\x1a\u200b\ufeff]+""")
_COMMENT = re.compile(r"(#|//|```|<!--).+|[-=*_~.`]{3,}|[\[\]{}][,;]?")
_HEADER = re.compile(
    r"(?i).*:|(.*[\W_])?(labels|classes|names|categories)([\W_].*)?"
    r"|\W*((label|class|name|category|id|index|display|description)[\W_]*)+"
)
_BACKGROUND = re.compile(
    r"(?i).*background.*|[-_?]*|[\W\d_]*(bg|none|null|nothing|dummy|blank|void|unused|unknown|other"
    r"|unlabell?ed|n/a|no.object|i don't know)[\W\d_]*"
)
_NUMBERED = re.compile(r'"?([0-9]{1,9})"?(?:[\s,:;)=|]|\.(?![0-9])).*|.*[,:;=\t]\s*([0-9]{1,9})')
# Models have ImageNet's 1000 classes both with and without a background, so any count may fit.
_FIRST_OF_IMAGENET = re.compile(r"(?i)(?<![a-z])(tench|n01440764)(?![a-z])")
_IMAGENET_CLASSES = 1000


class _Label(NamedTuple):
    text: str
    line: int = 0  # from 1, or 0 if the file is not read by lines


_Reading = dict[int, _Label]  # by the number that the file gives or implies
_UNLISTED_BACKGROUND = {0: _Label("(background)")}


class _Naming(NamedTuple):
    """A reading that fits an output, with the labels by class."""

    labels: _Reading
    note: str = ""  # what was assumed to make it fit


def top_classes(
    outputs: Mapping[str, Array], types: Mapping[str, TensorType], labels: Labels, path: Path | str
) -> list[str]:
    """Lines for the best classes of the first output that has one score for each label."""
    subject = repr(str(path))
    vectors = {name: array for name, array in outputs.items() if array.size in array.shape}
    for name, array in vectors.items():
        if naming := _naming(labels, array.size, subject):
            tensor = types[name]
            scores = (tensor.dequantize(array) if tensor.quant else array).astype(float).ravel()
            lines = [naming.note] if naming.note else []
            lines.append(f"Top classes of {name}:")
            for number in np.argsort(-scores, stable=True)[:_TOP_CLASSES]:
                text = naming.labels.get(number, _Label("")).text
                lines.append(_line(number, f"{scores[number]:.4g}", text))
            return lines
    raise _misfit(labels, vectors, subject)


def commonest_classes(name: str, scores: Array, labels: Labels) -> list[str]:
    """For an output with a row of scores at each position, such as a segmentation's."""
    names, classes = _by_class(labels), scores.shape[-1]
    if max(names) + 1 != classes or not scores.size:
        raise InputError(
            f"there are {max(names) + 1} labels, for an output of shape {scores.shape}"
        )
    counts = np.bincount(scores.argmax(-1).ravel())
    best = [n for n in np.argsort(-counts, stable=True)[:_TOP_CLASSES] if counts[n]]
    lines = (_line(n, f"{counts[n] / counts.sum():.1%}", names.get(n)) for n in best)
    return [f"Top classes of {name}, by their share of its positions:", *lines]


def detected_classes(name: str, classes: Array, scores: Array | None, labels: Labels) -> list[str]:
    """For an output of class numbers, such as a detector's. A score of 0 marks an unused place."""
    names, numbers = _by_class(labels), classes.ravel()
    if not (np.isfinite(numbers).all() and (numbers == numbers.astype(int)).all()):
        raise InputError("they are for class numbers, and the output holds fractions")
    if scores is None:
        first = map(int, numbers[:_TOP_CLASSES])
        return [f"First classes in {name}:", *(_line(n, "", names.get(n)) for n in first)]
    best = np.argsort(-scores.ravel().astype(float), stable=True)[:_TOP_CLASSES]
    found = [(int(numbers[n]), scores.flat[n]) for n in best if scores.flat[n]]
    return [f"Top classes in {name}:", *(_line(n, f"{s:.4g}", names.get(n)) for n, s in found)]


def _by_class(labels: Labels) -> dict[int, str]:
    return labels if isinstance(labels, dict) else dict(enumerate(labels))


def _line(number: int, score: str, text: str | None) -> str:
    return f"{number:6}  {score:>8}  {text or '(no name)'}"


def _naming(labels: Labels, classes: int, subject: str) -> _Naming | None:
    if isinstance(labels, dict):
        return _fit({number: _Label(text) for number, text in labels.items()}, classes)
    lines = [_Label(text, line) for line, text in enumerate(labels, 1)]
    numbered, others = _by_numbers(lines)
    by_numbers = _fit(numbered, classes) if len(numbered) > len(others) else None
    # Numbers that do not count up from the start may be part of the names, as in "5 stars".
    starts = 0 in numbered or (1 in numbered and not others)
    if by_numbers and starts and list(numbered) == sorted(numbered):
        return by_numbers
    fits = (_fit(reading, classes) for reading in _by_order(lines))
    namings = [each for each in fits if each and not _misplaces_imagenet(each.labels, classes)]
    namings += [by_numbers] if by_numbers else []
    _require_agreement(namings, lines, subject)
    return namings[0] if namings else None


def _strays(lines: Sequence[_Label]) -> tuple[set[_Label], set[_Label], set[_Label]]:
    """The lines that look like comments, like a header, and like blanks."""
    comments = {line for line in lines if _COMMENT.fullmatch(line.text)}
    blanks = {line for line in lines if _BLANK.fullmatch(line.text)}
    rest = [line for line in lines if line not in comments and line not in blanks]
    if len(rest) < 2 or _HEADER.fullmatch(rest[1].text):
        return comments, set(), blanks
    first, second = rest[0].text, rest[1].text
    has_header = _HEADER.fullmatch(first) or first == str(len(rest) - 1)
    starts_below = second.strip("_").lower() == "background" or _FIRST_OF_IMAGENET.search(second)
    is_title = starts_below and not _BACKGROUND.fullmatch(first)
    return comments, {rest[0]} if has_header or is_title else set(), blanks


def _by_order(lines: Sequence[_Label]) -> Iterator[_Reading]:
    """The lines in order, with and without each kind of stray line."""
    comments, header, blanks = _strays(lines)
    for dropped in (comments, set(), comments | header):
        for strays in (dropped, dropped | blanks):
            yield dict(enumerate(line for line in lines if line not in strays))


def _by_numbers(lines: Sequence[_Label]) -> tuple[_Reading, set[_Label]]:
    """The numbered lines, unless two that differ have the same number, and the other labels."""
    reading: _Reading = {}
    for line in lines:
        if not _COMMENT.fullmatch(line.text) and (found := _NUMBERED.fullmatch(line.text)):
            first = reading.setdefault(int(found[1] or found[2]), line)
            if first.text != line.text:
                return {}, set(lines)
    return reading, set(lines).difference(reading.values(), *_strays(lines))


def _fit(reading: _Reading, classes: int) -> _Naming | None:
    """Models and files differ on whether class 0 is a background, so either may have one more."""
    if not reading:
        return None
    extra, first = max(reading) + 1 - classes, reading.get(0, _Label("")).text
    has_background = "background" in first.lower() or _BLANK.fullmatch(first)
    if extra == 0:
        return _Naming(_UNLISTED_BACKGROUND | reading)
    shifted = {n - extra: label for n, label in reading.items() if n >= extra}
    if extra == 1 and _BACKGROUND.fullmatch(first):
        note = f"The model has one class fewer than the labels: leaving out the first, {first!r}."
    elif extra == -1 and not has_background and not _COMMENT.fullmatch(first):
        note = "The model has one class more than the labels: taking class 0 for a background."
        shifted |= _UNLISTED_BACKGROUND
    else:
        return None
    if _misplaces_imagenet(shifted, classes):
        return None
    return _Naming(shifted, note if first else "")


def _misplaces_imagenet(labels: _Reading, classes: int) -> bool:
    """Whether these are ImageNet's names, with the first in the wrong place."""
    start, last = classes - _IMAGENET_CLASSES, labels[classes - 1].text
    if start not in (0, 1) or _BACKGROUND.fullmatch(last):
        return False
    found = [n for n in range(3) if n in labels and _FIRST_OF_IMAGENET.search(labels[n].text)]
    return bool(found) and start not in found


def _require_agreement(namings: Sequence[_Naming], lines: Sequence[_Label], subject: str) -> None:
    strays = set[_Label]().union(*_strays(lines))
    numbers: dict[_Label, int] = {}
    for naming in namings:
        for number, label in naming.labels.items():
            if label not in strays and numbers.setdefault(label, number) != number:
                cause = "the numbers in its lines may be class numbers, or part of the names"
                if strays:
                    stray = min(strays, key=lambda each: each.line)
                    cause = f"{_described(stray)} may be a stray line, or stand for a class"
                raise InputError(
                    f"in {subject}, {_described(label)} may be class {numbers[label]} or {number}: "
                    f"{cause}. Give each class one line, in order, with 'n/a' if it has no name, "
                    "and remove all other lines"
                )


def _described(label: _Label) -> str:
    return f"line {label.line} ({reprlib.repr(label.text) if label.text else 'blank'})"


def _misfit(labels: Labels, vectors: Mapping[str, Array], subject: str) -> InputError:
    if isinstance(labels, dict):
        names, count = list(labels.values()), max(labels) + 1
    else:
        lines = [_Label(text, line) for line, text in enumerate(labels, 1)]
        strays = set[_Label]().union(*_strays(lines))
        names = [line.text for line in lines if line not in strays] or labels
        count = len(names)
    sizes = ", ".join(f"{name!r} has {array.size}" for name, array in vectors.items())
    problem = (
        f"no output has one score for each of the {count} labels in {subject}, which go from "
        f"{reprlib.repr(names[0])} to {reprlib.repr(names[-1])}: {sizes or 'none is a vector'}."
    )
    if not any(abs(count - array.size) <= 2 for array in vectors.values()):
        return InputError(f"{problem} Use this model's own labels, with one on each line")
    if any(map(_FIRST_OF_IMAGENET.search, names[:2])):
        problem += f" ImageNet has {_IMAGENET_CLASSES} classes from 'tench' on: if there are "
        problem += "more, number the lines from 0."
    return InputError(
        f"{problem} Look for a stray or a missing line. Only a first label such as 'background' "
        "may be extra"
    )
