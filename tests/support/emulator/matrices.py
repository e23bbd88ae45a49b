"""Tensor-core instructions: `mma`, which a warp runs, and Hopper's `wgmma`, which four warps run together.

A register of a warp holds eight rows of a matrix: each row is spread over four adjacent lanes.
"""

import numpy as np

from .machine import to_dtype

_WARP_SIZE, _WARP_GROUP_SIZE = 32, 128
_DEPTH_BYTES = 32


def _read_fragment(machine, register, ptx_type):
    """Return `register` as [warp, 8 rows, 16 bytes of elements]."""
    elements = machine.read_operand(register, "b32").view(to_dtype(ptx_type))
    return elements.reshape(machine.thread_count // _WARP_SIZE, 8, -1).astype(np.float64)


def _read_left_operand(machine, registers, ptx_type):
    """Return `registers` as [warp, 16 rows, depth]. The fragments are in column-major order."""
    fragments = [_read_fragment(machine, register, ptx_type) for register in registers]
    return np.block([fragments[0::2], fragments[1::2]])


def _write_accumulators(machine, targets, addends, product, ptx_type):
    """`product` is [warp, 16 rows, columns]. A lane holds two columns in each of two rows, for every eight columns."""
    fragments = product.reshape(-1, 2, 8, len(targets) // 4, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(targets), -1)
    for target, addend, values in zip(targets, addends, fragments):
        machine.write_register(target, values + addend, ptx_type)


def _execute_mma(machine, instruction):
    (targets, a, b, addends), (ptx_type, element_type) = instruction.operands, instruction.modifiers[-4:-2]
    columns = np.concatenate([_read_fragment(machine, register, element_type) for register in b], 2)
    product = _read_left_operand(machine, a, element_type) @ columns.swapaxes(1, 2)
    _write_accumulators(
        machine, targets, [machine.read_operand(register, ptx_type) for register in addends], product, ptx_type
    )


def _read_shared_matrix(machine, register, row_count, ptx_type, transposed):
    """Return the shared-memory matrix that the descriptor in `register` addresses, as [warp group, rows, depth]."""
    descriptor = machine.read_operand(register, "s64")[::_WARP_GROUP_SIZE, None, None]
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    swizzle = np.array([16, 128, 64, 32])[descriptor >> 62 & 3]
    assert (swizzle > 16).all(), "Expected a swizzled layout, which Triton always emits."
    row, byte = np.arange(row_count)[:, None], np.arange(_DEPTH_BYTES)
    if transposed:  # 16-bit elements only. Rows are then contiguous, and the depth is strided.
        row_offset, depth = 2 * row + byte % 2, byte // 2
        address = (
            start + row_offset // swizzle * leading + row_offset % swizzle + depth // 8 * stride + depth % 8 * swizzle
        )
    else:
        address = start + row // 8 * stride + row % 8 * swizzle + byte
    address ^= (address >> 7) % (swizzle // 16) * 16
    indices = machine.resolve_shared_address(address, machine.shared_base[::_WARP_GROUP_SIZE, None, None])
    return np.ascontiguousarray(machine.shared[indices]).view(to_dtype(ptx_type)).astype(np.float64)


def _execute_wgmma(machine, instruction):
    targets, a, b, accumulate, *options = instruction.operands
    ptx_type, element_type, _ = instruction.modifiers[-3:]
    assert options[:2] in ([], ["1", "1"]), f"Negated operands are not supported: got scales {options[:2]}."
    transposed = [flag == "1" for flag in ["0", "0", *options[2:]][-2:]]
    if isinstance(a, list):
        left = _read_left_operand(machine, a, element_type).reshape(machine.thread_count // _WARP_GROUP_SIZE, 64, -1)
    else:
        left = _read_shared_matrix(machine, a, 64, element_type, transposed[0])
    product = left @ _read_shared_matrix(machine, b, 2 * len(targets), element_type, transposed[1]).swapaxes(1, 2)
    accumulate = machine.read_operand(accumulate, "pred")
    addends = [np.where(accumulate, machine.read_operand(register, ptx_type), 0) for register in targets]
    _write_accumulators(machine, targets, addends, product, ptx_type)


HANDLERS = {"mma": _execute_mma, "wgmma": _execute_wgmma}
