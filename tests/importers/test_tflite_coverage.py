"""Which TFLite operators and versions are read, against LiteRT's own lists."""

import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import flowengine as fe
from flowengine.importers.tflite.converters import CONVERTERS
from flowengine.importers.tflite.coverage import LEFT_OUT, NEWEST_VERSIONS
from tests.support.tflite_cases import CASES, Maker, maker_for
from tests.support.tflite_files import describe, serialise

BUILTINS = {name for name in vars(schema.BuiltinOperator) if name.isupper()}


def at_version(version, *description):
    model, _ = describe(*description)
    model.operatorCodes[0].version = version
    return serialise(model)


def litert_has(kind, version):
    m = Maker("float32")
    try:
        Interpreter(model_content=at_version(version, kind, [m.x(1)], [m.y()]))
    except ValueError as error:
        return "Didn't find op" not in str(error)
    return True


def test_every_builtin_has_a_converter_or_a_reason():
    assert BUILTINS - CONVERTERS.keys() == LEFT_OUT.keys()


@pytest.mark.parametrize("kind", sorted(LEFT_OUT.keys() - {"CUSTOM"}))
def test_a_refusal_gives_the_reason(kind):
    m = Maker("float32")
    with pytest.raises(fe.UnsupportedError, match=f"{kind}: 'y0'\n{kind}: {LEFT_OUT[kind]}"):
        fe.read_graph(at_version(1, kind, [m.x(1)], [m.y()]))
    assert not ("LiteRT has no kernel" in LEFT_OUT[kind] and litert_has(kind, 1))


def test_the_newest_known_versions_exist_in_litert():
    assert NEWEST_VERSIONS.keys() <= CONVERTERS.keys()
    assert [
        kind for kind, version in NEWEST_VERSIONS.items() if not litert_has(kind, version)
    ] == []


def test_a_version_is_read_up_to_the_newest_known_one():
    for kind, (dtype, make) in {kind: rest for kind, *rest in CASES}.items():
        description, newest = (kind, *make(maker_for(dtype))), NEWEST_VERSIONS.get(kind, 1)
        fe.read_graph(at_version(newest, *description))
        for version in 0, newest + 1:
            words = f"{kind} version {version}: 'y0'\n.* that flowengine knows is {newest}"
            with pytest.raises(fe.UnsupportedError, match=words):
                fe.read_graph(at_version(version, *description))
