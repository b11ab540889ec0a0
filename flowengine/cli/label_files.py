"""Reads a labels file: text with a label a line, or a list or map in JSON's or Python's syntax."""

import ast
import contextlib
import io
import json
import re
import reprlib
from pathlib import Path

from flowengine.ops.errors import InputError

# A text file's lines, of which any may be a stray one, or a list's or a map's names by number.
Labels = list[str] | dict[int, str]

# A bracket alone does not tell, since text may start with a label such as [PAD].
_STRUCTURED = re.compile(r"""\s*[\[{]\s*(["'\[{]|\d+\s*:|null\b|[\]}]\Z)""")
_KEYS_OF_LABELS = ("id2label", "labels", "classes", "class_names", "names")
_INDEX = re.compile(r"[0-9]{1,9}")
_WORDNET_ID = re.compile(r"n[0-9]{8}")


def read_labels(path: Path) -> Labels:
    try:
        return parse_labels(path.read_bytes(), repr(str(path)))
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from None


def parse_labels(data: bytes, subject: str) -> Labels:
    not_utf8 = InputError(f"{subject} is not UTF-8 text: save it as that")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().rstrip()
    except UnicodeDecodeError:
        raise not_utf8 from None
    if "\0" in text:  # as in UTF-16 with no byte-order mark
        raise not_utf8
    labels: Labels = [line.strip() for line in text.split("\n")]
    if _STRUCTURED.match(text):
        labels = _names_by_number(_parse(text, subject), subject)
    if not text or not labels:
        raise InputError(f"{subject} has no labels")
    return labels


def _parse(text: str, subject: str) -> object:
    """ImageNet's names are often passed round as a Python dict, which is not quite JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            return ast.literal_eval(text.lstrip())
        raise InputError(
            f"{subject} starts like JSON, but is no whole list or map ({error}): "
            "repair it, or save it with a label a line"
        ) from None


def _names_by_number(content: object, subject: str) -> dict[int, str]:
    if isinstance(content, dict):
        inner = (content.get(key) for key in _KEYS_OF_LABELS)
        content = next((each for each in inner if isinstance(each, list | dict)), content)
    if isinstance(content, list):
        pairs = list(enumerate(content))
    elif isinstance(content, dict) and all(type(value) is int for value in content.values()):
        pairs = [(number, name) for name, number in content.items()]
    else:
        pairs = list(content.items()) if isinstance(content, dict) else [(0, content)]
    names: dict[int, str] = {}
    for number, entry in pairs:
        words = entry if isinstance(entry, list) else ["" if entry is None else entry]
        if not _INDEX.fullmatch(str(number)) or not all(isinstance(w, str) for w in words):
            raise InputError(
                f"{subject} must hold a list of names, a map between numbers and names, or an "
                f"'id2label' that does, but it has {reprlib.repr({number: entry})}"
            )
        if int(number) in names:
            raise InputError(f"{subject} gives class {number} two names: remove one")
        is_keras_pair = len(words) == 2 and _WORDNET_ID.fullmatch(words[0])
        names[int(number)] = words[1] if is_keras_pair else ", ".join(words)
    return names
