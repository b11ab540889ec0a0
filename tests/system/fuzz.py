"""Loads and runs mutated models. Every outcome must be a result, a FlowError or a timeout.

Kernels run between guard pages, and the process under a cap on memory. `make fuzz` runs this for
long. A case depends only on its format and number, so `--first N --count 1` repeats it.
"""

import argparse
import copy
import faulthandler
import functools
import random
import resource
import sys
import traceback
import warnings
from collections import Counter
from contextlib import closing, suppress

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

import flowengine as fe
from benchmarks import conformance
from tests.importers import test_mistakes_numbers, test_mistakes_versions, test_mistakes_windows
from tests.support.guard_pages import guarded
from tests.support.tflite_cases import CASES, maker_for
from tests.support.tflite_files import describe, serialise
from tests.support.trials import Trials

INTEGERS = [0, 0, 1, -1, 2, -2, 3, 5, 7, 17, 64, 255, -128, 2**15, 2**31 - 1, -(2**31)]
LONGS = [*INTEGERS, 2**32, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-40, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
MEMORY, SECONDS = 8 << 30, 60  # for the process, and for one case


@functools.cache
def generators():
    modules = test_mistakes_numbers, test_mistakes_versions, test_mistakes_windows
    return [test for each in modules for test in vars(each).values() if hasattr(test, "add_case")]


@functools.cache
def node_cases():
    return [case for case in conformance.cases().values() if conformance.is_ordinary(case)]


def onnx_case(chance):
    """One of our generated nodes, or one of ONNX's cases, which add subgraphs and functions."""
    if chance.random() < 0.5:
        generator = chance.choice(generators())
        trials = Trials(chance.random(), chance.choice(generator.opsets))
        while not trials.cases:
            generator.add_case(trials)
        model, feed = trials.net.model(*trials.cases[0][0]), trials.net.feed
    else:
        case = chance.choice(node_cases())
        model, arrays = copy.deepcopy(case.model), conformance._arrays(case.data_sets[0][0])
        feed = {x.name: np.asarray(a) for x, a in zip(model.graph.input, arrays, strict=True)}
    for _ in range(chance.choice([1, 1, 2, 3])):
        if feed and chance.random() < 0.4:
            name = chance.choice(list(feed))
            feed[name] = disturbed(feed[name], chance)
            if chance.random() < 0.5:  # what was data is now known at load
                model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
        else:
            mutate_message(model, chance)
    return model.SerializeToString(), feed


def disturbed(array, chance):
    array, pool = np.array(array), FLOATS if array.dtype.kind == "f" else LONGS
    if array.size:
        array.flat[chance.randrange(array.size)] = np.array(chance.choice(pool)).astype(array.dtype)
    return array


def fields_in(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields_in(inner)


def mutate_message(model, chance):
    def other(old):
        if isinstance(old, bytes):
            return flipped(old, chance)
        if isinstance(old, str):
            return chance.choice([*names, chance.choice(operators()), ""])
        if isinstance(old, float):
            return chance.choice(FLOATS)
        is_long = field.cpp_type == FieldDescriptor.CPPTYPE_INT64
        return chance.choice([old + 1, old - 1, chance.choice(LONGS if is_long else INTEGERS)])

    fields = list(fields_in(model))
    names = [name for node in model.graph.node for name in (*node.input, *node.output)]
    weights = [1 if field.cpp_type == FieldDescriptor.CPPTYPE_STRING else 3 for _, field in fields]
    [(message, field)] = chance.choices(fields, weights)
    value = getattr(message, field.name)
    with suppress(ValueError):  # it is out of the field's range
        if not field.is_repeated:
            is_cleared = field.message_type or chance.random() < 0.1
            message.ClearField(field.name) if is_cleared else setattr(
                message, field.name, other(value)
            )
        elif field.message_type or chance.random() < 0.3:
            place = chance.randrange(len(value))
            value.append(value[place]) if chance.random() < 0.5 else value.pop(place)
        else:
            place = chance.randrange(len(value))
            value[place] = other(value[place])


@functools.cache
def operators():
    return sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def tflite_case(chance):
    kind, dtype, make = chance.choice(CASES)
    model, feed = describe(kind, *make(maker_for(dtype)))
    for _ in range(chance.choice([1, 1, 2, 3])):
        if feed and chance.random() < 0.2:
            name = chance.choice(list(feed))
            feed[name] = disturbed(feed[name], chance)
        else:
            mutate_object(model, chance)
    return serialise(model), feed


def attributes_in(table):
    for name, value in vars(table).items():
        inner = value if isinstance(value, list) else [value]
        if inner and all(hasattr(each, "Pack") for each in inner):
            yield from (found for each in inner for found in attributes_in(each))
        elif isinstance(value, int | float | list | np.ndarray):
            yield table, name


def mutate_object(model, chance):
    def other(old):
        if isinstance(old, float):
            return chance.choice(FLOATS)
        return chance.choice([int(old) + 1, int(old) - 1, chance.choice(INTEGERS)])

    table, name = chance.choice(list(attributes_in(model)))
    old = getattr(table, name)
    if isinstance(old, np.ndarray):
        new = np.frombuffer(flipped(old.tobytes(), chance), old.dtype)
    elif isinstance(old, list):
        place = chance.randrange(len(old) or 1)
        put = chance.choice([[], *[[other(each) for each in old[place:][:1]]] * 3, [1, 1]])
        new = [*old[:place], *put, *old[place + 1 :]]
    else:
        new = other(old)
    setattr(table, name, new)
    try:
        serialise(model)
    except (TypeError, OverflowError):  # it is out of the field's range
        setattr(table, name, old)


def flipped(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3) * bool(data)):
        data[chance.randrange(len(data))] = chance.choice([0, 1, 127, 255, chance.randrange(256)])
    return bytes(data)


def case_of(kind, number):
    chance = random.Random(f"{kind} {number}")
    data, feed = {"onnx": onnx_case, "tflite": tflite_case}[kind](chance)
    return flipped(data, chance) if chance.random() < 0.15 else data, feed


def attempt(engine, data, feed):
    """Inputs follow the model's mutations, or nearly every run would end at the first check."""
    with closing(engine.load(data)) as model:
        inputs = {}
        for name, tensor in model.inputs.items():
            given = feed.get(name, np.ones(()))
            if not isinstance(tensor, fe.TensorType | fe.UnrankedType):
                return "loaded"
            declared = given.shape if tensor.shape is None else tensor.shape
            extents = zip(declared, [*given.shape, *[2] * len(declared)], strict=False)
            shape = [wanted if isinstance(wanted, int) else n for wanted, n in extents]
            if np.prod([max(n, 1) for n in shape], dtype=object) > 1 << 22:
                return "loaded"
            inputs[name] = np.resize(given, shape).astype(tensor.dtype)
        model.run(inputs, timeout=2)
    return "result"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=["onnx", "tflite"])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    options, outcomes = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    faulthandler.enable()
    limits = {"threads": 2, "memory_limit": 1 << 28}
    with guarded(fe.Engine(["cpu"], **limits)) as cpu, fe.Engine(["reference"], **limits) as host:
        for number in range(options.first, options.first + options.count):
            for kind in options.formats:
                print(f"\r{kind} {number} ", end="", file=sys.stderr)  # the last words of a crash
                case = case_of(kind, number)
                faulthandler.dump_traceback_later(SECONDS, exit=True)
                try:
                    outcomes[attempt(host if number % 3 == 0 else cpu, *case)] += 1
                except (fe.FlowError, TimeoutError) as error:
                    outcomes[type(error).__name__] += 1
                except Exception:
                    outcomes["FAILED"] += 1
                    print(f"\nFAILED: {kind} {number}\n{traceback.format_exc(-4)}", flush=True)
                faulthandler.cancel_dump_traceback_later()
    print(f"\n{dict(outcomes.most_common())}")
    sys.exit(bool(outcomes["FAILED"]))


if __name__ == "__main__":
    main()
