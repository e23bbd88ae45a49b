"""Instructions that operate on one thread's registers."""

import operator

import numpy as np

from .machine import to_bits_type, to_dtype


def _make_elementwise_handler(function):
    """Operands and result have the instruction's type. A type such as `f16x2` packs two values in a register."""

    def execute_instruction(machine, instruction):
        target, *sources = instruction.operands
        ptx_type = instruction.type
        if instruction.modifiers[-2:] == ["f32", "f16"]:  # From sm_100 on: the last operand and the result are FP32.
            halves = (machine.read_operand(operand, "f16").astype(np.float32) for operand in sources[:-1])
            return machine.write_register(target, function(*halves, machine.read_operand(sources[-1], "f32")), "f32")
        if ptx_type.endswith("x2"):
            element_dtype, packed_type = to_dtype(ptx_type[:-2]), f"b{2 * int(ptx_type[1:-2])}"
            result = function(*(machine.read_operand(operand, packed_type).view(element_dtype) for operand in sources))
            return machine.write_register(target, result.astype(element_dtype).view(to_dtype(packed_type)), packed_type)
        result = function(*(machine.read_operand(operand, ptx_type) for operand in sources))
        machine.write_register(target, _saturate_values(result) if "sat" in instruction.modifiers else result, ptx_type)

    return execute_instruction


def _saturate_values(values):
    assert values.dtype.kind == "f"
    return np.fmin(np.fmax(values, 0), 1)


def _make_min_max_handler(with_nan, without_nan):
    """The instruction takes two operands or, from sm_100 on, three."""

    def execute_instruction(machine, instruction):
        function = with_nan if "NaN" in instruction.modifiers else without_nan
        _make_elementwise_handler(lambda *operands: function.reduce(operands))(machine, instruction)

    return execute_instruction


def _divide_values(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _execute_multiply(machine, instruction):
    """`mul` and `mad`. For integers, the result is the low half, the high half or the full width of the product."""
    ptx_type, (target, *sources) = instruction.type, instruction.operands
    if ptx_type[0] == "f":
        return _make_elementwise_handler(operator.mul)(machine, instruction)
    a, b = (machine.read_operand(operand, ptx_type) for operand in sources[:2])
    width = int(ptx_type[1:])
    if "lo" in instruction.modifiers:
        product = a * b
    elif "hi" in instruction.modifiers:
        wide_dtype = object if width == 64 else to_dtype(f"{ptx_type[0]}64")
        product = (a.astype(wide_dtype) * b.astype(wide_dtype) >> width).astype(a.dtype)
    else:
        ptx_type = f"{ptx_type[0]}{2 * width}"
        product = a.astype(to_dtype(ptx_type)) * b.astype(to_dtype(ptx_type))
    machine.write_register(
        target, product + machine.read_operand(sources[2], ptx_type) if sources[2:] else product, ptx_type
    )


def _execute_shift(machine, instruction):
    target, source, distance = instruction.operands
    values = machine.read_operand(source, instruction.type)
    distance = np.minimum(machine.read_operand(distance, "u32"), 8 * values.itemsize).astype(values.dtype)
    machine.write_register(
        target, values << distance if instruction.name == "shl" else values >> distance, instruction.type
    )


def _execute_funnel_shift(machine, instruction):
    """Shift two concatenated registers. A left shift returns the high half, and a right shift the low half."""
    (direction, mode, _), (target, *sources) = instruction.modifiers, instruction.operands
    low, high, distance = (machine.read_operand(operand, "b32").astype(np.uint64) for operand in sources)
    combined, distance = high << 32 | low, distance % 32 if mode == "wrap" else np.minimum(distance, 32)
    machine.write_register(target, combined << distance >> 32 if direction == "l" else combined >> distance, "b32")


def _execute_bit_extract(machine, instruction):
    target, source, start, length = instruction.operands
    values = machine.read_operand(source, instruction.type)
    unused_bits = 8 * values.itemsize - int(length)
    machine.write_register(target, values << (unused_bits - int(start)) >> unused_bits, instruction.type)


def _execute_byte_permute(machine, instruction):
    """Each nibble of the selector selects one of eight bytes. If its top bit is set, that byte's sign is replicated."""
    assert instruction.modifiers == ["b32"]
    low, high, selector = (machine.read_operand(operand, "b32") for operand in instruction.operands[1:])
    nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
    selected = np.take_along_axis(np.stack([low, high], 1).view(np.int8), nibbles & 7, 1)
    machine.write_register(
        instruction.operands[0], np.where(nibbles & 8, selected >> 7, selected).view(np.uint32)[:, 0], "b32"
    )


def _execute_convert(machine, instruction):
    (*modes, target_type, source_type), (target, *sources) = instruction.modifiers, instruction.operands
    assert set(modes) <= {"rn", "sat"}, instruction.opcode
    values = [machine.read_operand(operand, source_type) for operand in sources]
    if target_type == "f16x2":
        return machine.write_register(target, np.stack(values[::-1], 1).astype(np.float16).view(np.uint32)[:, 0], "b32")
    machine.write_register(target, _saturate_values(values[0]) if "sat" in modes else values[0], target_type)


def _execute_move(machine, instruction):
    """`mov` packs a vector source, or unpacks into a vector target."""
    (target, source), ptx_type = instruction.operands, to_bits_type(instruction.type)
    if isinstance(source, list):
        element_type = f"b{int(ptx_type[1:]) // len(source)}"
        elements = np.stack([machine.read_operand(operand, element_type) for operand in source], 1)
        machine.write_register(target, elements.view(to_dtype(ptx_type))[:, 0], ptx_type)
    elif isinstance(target, list):
        element_type = f"b{int(ptx_type[1:]) // len(target)}"
        elements = machine.read_operand(source, ptx_type).view(to_dtype(element_type))
        for register, values in zip(target, elements.reshape(machine.thread_count, -1).T):
            machine.write_register(register, values, element_type)
    else:
        machine.write_register(target, machine.read_operand(source, ptx_type), ptx_type)


def _execute_compare(machine, instruction):
    (relation, ptx_type), (target, *sources) = instruction.modifiers, instruction.operands
    machine.write_register(
        target, getattr(operator, relation)(*(machine.read_operand(operand, ptx_type) for operand in sources)), "pred"
    )


def _execute_select(machine, instruction):
    (target, *sources, condition), ptx_type = instruction.operands, instruction.type
    selected = np.where(
        machine.read_operand(condition, "pred"), *(machine.read_operand(operand, ptx_type) for operand in sources)
    )
    machine.write_register(target, selected, ptx_type)


HANDLERS = {
    "add": _make_elementwise_handler(operator.add),
    "sub": _make_elementwise_handler(operator.sub),
    "neg": _make_elementwise_handler(operator.neg),
    "and": _make_elementwise_handler(operator.and_),
    "or": _make_elementwise_handler(operator.or_),
    "xor": _make_elementwise_handler(operator.xor),
    "not": _make_elementwise_handler(operator.invert),
    "div": _make_elementwise_handler(_divide_values),
    "rem": _make_elementwise_handler(np.fmod),
    "ex2": _make_elementwise_handler(np.exp2),
    "fma": _make_elementwise_handler(lambda a, b, c: a.astype(np.float64) * b + c),
    "max": _make_min_max_handler(np.maximum, np.fmax),
    "min": _make_min_max_handler(np.minimum, np.fmin),
    "mul": _execute_multiply,
    "mad": _execute_multiply,
    "shl": _execute_shift,
    "shr": _execute_shift,
    "shf": _execute_funnel_shift,
    "bfe": _execute_bit_extract,
    "prmt": _execute_byte_permute,
    "cvt": _execute_convert,
    "mov": _execute_move,
    "setp": _execute_compare,
    "selp": _execute_select,
}
