"""Prints the shared form of a matrix product, which multiplies rows from several requests."""

from flowengine.devices.cpu.printer import LlvmPrinter, read_operands
from flowengine.devices.cpu.runner import ROW_FRAME, ROW_NUMBER, ROW_OPERANDS, ROW_WORDS
from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.language import Pointer, Var
from flowengine.devices.kernels.target import Target


def print_shared_product(signature: Signature, target: Target, name: str) -> str:
    """A function of (row list, its length, first item, end, workspace).

    For each row, the list says where its request's own call of the product has its operands.
    """
    k, product = LlvmPrinter(target, name, 5), signature.kernel
    assert isinstance(product, Gemm)
    listed, count, first, end, _ = k.parameters
    k.lanes = product.lanes(target)

    def enter(row: Var) -> tuple[list[Pointer], Var]:
        entry = k.pointer(listed) + row * ROW_WORDS
        words, bases = entry.load(ROW_OPERANDS), entry.load(ROW_FRAME)
        pointers, arguments = read_operands(k, signature, words, bases)
        signature.set_arguments(k, arguments)
        return pointers, entry.load(ROW_NUMBER)

    for item in k.range(first, end):
        product.emit_shared(k, item, count, enter)
    return k.finish()
