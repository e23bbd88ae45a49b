"""Instructions that move data between registers, threads, shared memory and global memory."""

import numpy as np

from .machine import to_dtype


def _to_register_list(operand):
    return operand if isinstance(operand, list) else [operand]


def _execute_load(machine, instruction):
    (targets, address), space, ptx_type = instruction.operands, instruction.modifiers[0], instruction.type
    targets = _to_register_list(targets)
    values = np.zeros((machine.thread_count, len(targets)), to_dtype(ptx_type))
    if space == "param":
        values[:] = machine.parameters[int(address[0].rpartition("_")[2])]
    else:
        memory, indices = machine.resolve_address(space, address, values[0].nbytes, machine.active)
        values[machine.active] = memory[indices].view(values.dtype)
    for target, column in zip(targets, values.T):
        machine.write_register(target, column, ptx_type)


def _execute_store(machine, instruction):
    address, sources = instruction.operands
    values = np.stack([machine.read_operand(source, instruction.type) for source in _to_register_list(sources)], 1)
    memory, indices = machine.resolve_address(instruction.modifiers[0], address, values[0].nbytes, machine.active)
    memory[indices] = values[machine.active].view(np.uint8)


def _execute_async_copy(machine, instruction):
    """`cp.async`. A source length of zero reads nothing, and fills with zeros."""
    target, source, size, *length = instruction.operands
    length, size = machine.read_operand(length[0] if length else size, "u32"), int(size, 0)
    assert np.isin(length, (0, size)).all()
    values, read_mask = np.zeros((machine.thread_count, size), np.uint8), machine.active & (length > 0)
    memory, indices = machine.resolve_address("global", source, size, read_mask)
    values[read_mask] = memory[indices]
    memory, indices = machine.resolve_address("shared", target, size, machine.active)
    memory[indices] = values[machine.active]


def _execute_matrix_move(machine, instruction):
    """`ldmatrix` and `stmatrix`. Lanes supply the row addresses, and each holds two elements of every 8×8 matrix."""
    assert {"m8n8", "b16"} <= set(instruction.modifiers) and machine.active.all()
    is_load = instruction.name == "ldmatrix"
    registers, address = instruction.operands if is_load else instruction.operands[::-1]
    memory, indices = machine.resolve_address("shared", address, 16, machine.lane < 8 * len(registers))
    matrices = indices.reshape(-1, len(registers), 8, 8, 2)  # Warp, matrix, row, column, byte.
    if "trans" in instruction.modifiers:
        matrices = matrices.swapaxes(2, 3)
    for index, register in enumerate(registers):
        byte_indices = np.ascontiguousarray(matrices[:, index]).reshape(machine.thread_count, 4)
        if is_load:
            machine.write_register(register, memory[byte_indices].view(np.uint32)[:, 0], "b32")
        else:
            memory[byte_indices] = machine.read_operand(register, "b32").view(np.uint8).reshape(-1, 4)


def _execute_shuffle(machine, instruction):
    target, source, lane_operand, clamp, _ = instruction.operands
    assert int(clamp, 0) == 31
    lane_operand = machine.read_operand(lane_operand, "s32") & 31
    lane = {"idx": lane_operand, "bfly": machine.lane ^ lane_operand}[instruction.modifiers[1]]
    machine.write_register(
        target, machine.read_operand(source, "b32")[np.arange(machine.thread_count) - machine.lane + lane], "b32"
    )


HANDLERS = {
    "ld": _execute_load,
    "st": _execute_store,
    "cp": _execute_async_copy,
    "ldmatrix": _execute_matrix_move,
    "stmatrix": _execute_matrix_move,
    "shfl": _execute_shuffle,
}
