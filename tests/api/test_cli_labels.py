"""A labels file gives each class its own name, or a message that names the cause."""

import json

import numpy as np
import pytest

import flowengine as fe
from flowengine.cli.label_files import read_labels
from flowengine.cli.labels import top_classes

NAMES = ["ant", "bee", "cat"]
IMAGENET = ["tench, Tinca tinca", *(f"thing{n}" for n in range(1, 1000))]


@pytest.fixture
def printed(tmp_path):
    """The lines for a model with so many classes, whose last ones are the best."""

    def lines(text, classes, encoding="utf-8"):
        (path := tmp_path / "labels").write_bytes(text.encode(encoding))
        outputs = {"y": np.arange(classes, dtype="f")[None]}
        types = {"y": fe.TensorType.of([1, classes], "float32")}
        return top_classes(outputs, types, read_labels(path), path)

    return lines


def names(lines):
    rows = lines[lines.index("Top classes of y:") + 1 :]
    return [row.split(maxsplit=2)[2] for row in reversed(rows)]


@pytest.mark.parametrize(
    "text",
    [
        *("\n\nant\nbee\ncat\n\n\n", "\ufeffant\r\n\r\nbee\r\n\r\ncat\r\n", "ant\n \nbee\ncat"),
        *("# Insects\nant\nbee\n// Others\ncat", "ant\nbee\ncat\n#end", "ant\nbee\ncat\n\x1a"),
        *("label\nant\nbee\ncat", "My classes\n---\n\nant\nbee\ncat", "3\nant\nbee\ncat"),
        *("class_name\nant\n,,\nbee\ncat", "```\nant\nbee\ncat\n```", "[\nant\nbee\ncat\n]"),
        *("???\nant\nbee\ncat", "name\n__background__\nant\nbee\ncat"),
        *(json.dumps(NAMES), json.dumps(NAMES, indent=1), json.dumps([None, *NAMES]), str(NAMES)),
        *('{"2": "cat", "0": "ant", "1": "bee"}', '{"1": "ant", "2": "bee", "3": "cat"}'),
        *("{0: 'ant',\n 1: 'bee',\n 2: 'cat'}", '{"cat": 2, "ant": 0, "bee": 1}'),
        json.dumps({"num_layers": 2, "id2label": dict(enumerate(NAMES))}, indent=2),
        json.dumps({n: [f"n0144076{n}", name] for n, name in enumerate(NAMES)}),
        json.dumps({"labels": NAMES}),
    ],
)
def test_forms_of_one_list(printed, text):
    assert names(printed(text, 3)) == NAMES


@pytest.mark.parametrize(
    "text, expected",
    [
        ("0 ant\n3 cat", ["0 ant", "(no name)", "(no name)", "3 cat"]),
        ("id,name\n1,ant\n4,cat", ["1,ant", "(no name)", "(no name)", "4,cat"]),
        ("id,name\n1,ant\n3,cat", ["1,ant", "(no name)", "3,cat"]),
        ("ant\t0\ncat\t2", ["ant\t0", "(no name)", "cat\t2"]),
        ("0: ant\n\n1: bee", ["(background)", "0: ant", "1: bee"]),
        ("0 ant\n1 bee\nthe end", ["(background)", "0 ant", "1 bee"]),
        ("0 ant\n1 bee\n1 bee", ["(background)", "0 ant", "1 bee"]),
        ("1. ant\n2. bee", ["1. ant", "2. bee"]),
        ("1. ant\n2. bee", ["(background)", "1. ant", "2. bee"]),
        ("ant\n\n\ncat", ["ant", "(no name)", "(no name)", "cat"]),
        ("background\nant\n\ncat", ["background", "ant", "(no name)", "cat"]),
        ("# Insects\nant\nbee", ["(background)", "ant", "bee"]),
        ('[\n"ant",\n"bee"\n]', ["(background)", "ant", "bee"]),
    ],
)
def test_numbers_gaps_and_backgrounds(printed, text, expected):
    assert names(printed(text, len(expected))) == expected


@pytest.mark.parametrize(
    "labels",
    [
        *(["20 mph", "50 mph", "stop"], ["0", "1", "2"], ["2", "1", "0"], ["[PAD]", "[UNK]", "a"]),
        *(["#red", "#blue"], ["name", "email", "phone"], ["ant", "n/a", "???"], ["#", ",", "a"]),
        ["none", "1 euro", "2 euro"],
    ],
)
def test_names_that_look_like_something_else(printed, labels):
    assert names(printed("\n".join(labels), len(labels))) == labels


def test_an_assumed_background_is_said(printed):
    assert "taking class 0 for a background" in printed("ant\nbee", 3)[0]
    assert "leaving out the first, 'none'" in printed("none\nant\nbee", 2)[0]
    assert printed("ant\nbee", 2)[0] == "Top classes of y:"


@pytest.mark.parametrize(
    "text, words",
    [
        ("ant\n\nbee", r"'ant'\) may be class 0 or 1: line 2 \(blank\) may be a stray line"),
        ("ant\nbee\n# end", r"line 3 \('# end'\) may be a stray line"),
        ("background\nant\n\nbee", r"line 3 \(blank\) may be a stray line"),
        ("2 stars\n1 star\n0 stars", "class numbers, or part of the names"),
        ("ant\nbee\ncat\nthe end", "4 labels.*'ant' to 'the end': 'y' has 3. Look for a stray"),
        ("ant\nbee\nbee\ncat", "Look for a stray or a missing line"),
        ("background\nant", "Look for a stray or a missing line"),
        ('["ant", "bee", "cat", "dog"]', "each of the 4 labels"),
        ('{"999999999": "ant"}', "this model's own labels"),
        ('[\n"ant",\n"bee"', "starts like JSON.*line 3"),
        ('{"model_type": "vit"}', "must hold a list of names.*'model_type'"),
        ('[{"id": 0, "name": "ant"}]', "must hold a list of names"),
        ('{"ant": 0, "bee": 0}', "class 0 two names"),
        ("[]", "has no labels"),
    ],
)
def test_a_file_in_doubt_is_refused(printed, text, words):
    with pytest.raises(fe.InputError, match=words):
        printed(text, 3)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_named(printed, encoding):
    with pytest.raises(fe.InputError, match="not UTF-8"):
        printed("ant\nbee\ncat\n", 3, encoding)


@pytest.mark.parametrize("classes", [1000, 1001])
@pytest.mark.parametrize("first", [[], ["background"]])
def test_imagenet_with_a_stray_or_a_missing_line(printed, classes, first):
    def with_line(place, stray):
        lines = [*first, *IMAGENET]
        return "\n".join([*lines[:place], stray, *lines[place:]])

    for place in (0, 100, 1001):
        for stray in ("", "# comment", "]"):
            assert names(printed(with_line(place, stray), classes)) == IMAGENET[-5:]
    assert names(printed(with_line(0, "ILSVRC 2012"), classes)) == IMAGENET[-5:]
    fewer = first + IMAGENET[:100] + IMAGENET[101:]
    for text in (with_line(100, "Birds"), with_line(1001, "the end"), "\n".join(fewer)):
        with pytest.raises(fe.InputError, match="stray or a missing line"):
            printed(text, classes)


def test_imagenet_with_its_background_last(printed):
    assert names(printed("\n".join([*IMAGENET, "background"]), 1001))[-2] == IMAGENET[-1]


def test_a_class_after_imagenets_needs_its_number(printed):
    labels = [*IMAGENET, "unicorn"]
    with pytest.raises(fe.InputError, match="number the lines from 0"):
        printed("\n".join(labels), 1001)
    numbered = "\n".join(f"{n} {name}" for n, name in enumerate(labels))
    assert names(printed(numbered, 1001))[-1] == "1000 unicorn"


def test_a_json_list_of_imagenet_that_lacks_a_name(printed):
    with pytest.raises(fe.InputError, match="each of the 999 labels"):
        printed(json.dumps(IMAGENET[:-1]), 1000)
