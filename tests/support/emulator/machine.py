"""The state of a launch: each register is an array with an element for every thread."""

from functools import cache

import numpy as np

_SHARED_START = 1024
_GUARD_BYTES = 1 << 16
"""The number of unmapped bytes around each argument."""
_POISON = 0xFF
"""The initial byte of registers and shared memory: NaN in any floating-point type."""


class KernelFault(AssertionError):
    """The kernel performed an operation that would trap on a GPU, or that violates its contract."""


@cache
def to_dtype(ptx_type):
    if ptx_type == "pred":
        return np.dtype(np.bool_)
    return np.dtype({"s": "i", "u": "u", "b": "u", "f": "f"}[ptx_type[0]] + str(int(ptx_type[1:]) // 8))


def to_bits_type(ptx_type):
    return ptx_type if ptx_type == "pred" else f"b{ptx_type[1:]}"


def _align_size(size):
    return -(-size // 1024) * 1024


class Machine:
    def __init__(self, grid, threads_per_block, shared_bytes, arguments):
        block_count = grid[0] * grid[1]
        self.thread_count = block_count * threads_per_block
        block, thread = np.divmod(np.arange(self.thread_count, dtype=np.uint32), np.uint32(threads_per_block))
        self.lane = (thread % 32).astype(np.int64)
        self.registers = {"%tid.x": thread, "%ctaid.x": block % grid[0], "%ctaid.y": block // grid[0]}
        self.registers["global_smem"] = np.full(self.thread_count, _SHARED_START, np.uint32)
        self.all_threads = self.active = np.ones(self.thread_count, bool)
        self.may_access_global, self.global_traffic_bytes = True, 0

        self.shared_end = _SHARED_START + shared_bytes
        self.shared = np.full(block_count * _align_size(self.shared_end), _POISON, np.uint8)
        self.shared_base = block.astype(np.int64) * _align_size(self.shared_end)

        self.parameters, self.regions, end = [], [], _GUARD_BYTES
        for argument in arguments:
            self.parameters.append(end if isinstance(argument, np.ndarray) else argument)
            if isinstance(argument, np.ndarray):
                self.regions.append((slice(end, end + argument.nbytes), argument.reshape(-1).view(np.uint8)))
                end += _align_size(argument.nbytes) + _GUARD_BYTES
        self.memory, self.mapped = np.zeros(end, np.uint8), np.zeros(end, bool)
        for region, data in self.regions:
            self.memory[region], self.mapped[region] = data, True

    def copy_to_arguments(self):
        for region, data in self.regions:
            data[:] = self.memory[region]

    def set_predicate(self, predicate):
        """Set the active threads for the next instruction from `predicate`."""
        self.active = self.all_threads if predicate is None else self.read_operand(predicate, "pred")

    def read_operand(self, operand, ptx_type):
        """Read `operand`, a register or a literal. If a register is wider than `ptx_type`, return its low bits."""
        dtype = to_dtype(ptx_type)
        if (bits := self.registers.get(operand)) is None:
            if operand[0] == "!":
                return ~self.read_operand(operand[1:], "pred")
            if operand[0] == "%":
                return np.full(self.thread_count * dtype.itemsize, _POISON, np.uint8).view(dtype)
            literal = int(operand[2:], 16) if operand.startswith("0f") else int(operand.rstrip("U"), 0)
            bits = np.full(self.thread_count, literal % 2**64, np.uint64)
        return bits.astype(to_dtype(to_bits_type(ptx_type)), copy=False).view(dtype)

    def write_register(self, register, values, ptx_type):
        """Write `values` to `register`. A signed value is sign-extended to fill a wider register."""
        values = np.ascontiguousarray(values.astype(to_dtype(ptx_type), copy=False))
        storage_type = "b64" if ptx_type in ("s8", "s16") else to_bits_type(ptx_type)
        bits = values.astype(np.uint64) if ptx_type in ("s8", "s16") else values.view(to_dtype(storage_type))
        if self.active is not self.all_threads:
            bits = np.where(self.active, bits, self.read_operand(register, storage_type))
        self.registers[register] = bits

    def resolve_address(self, space, terms, size, active):
        """Return the memory array of `space`, and per `active` thread the indices of `size` bytes at `sum(terms)`."""
        address = sum(
            self.read_operand(term, "s32" if space == "shared" else "s64")[active].astype(np.int64) for term in terms
        )
        if (address % size).any():
            raise KernelFault(
                f"Access to {space} memory is misaligned: expected an address that is a multiple of {size}."
            )
        if space == "shared":
            return self.shared, self.resolve_shared_address(
                address[:, None] + np.arange(size), self.shared_base[active, None]
            )
        indices = address[:, None] + np.arange(size)
        if not self.mapped.take(indices, mode="clip").all():
            raise KernelFault("Access to global memory is out of bounds: expected an address within an array argument.")
        if not self.may_access_global:
            raise KernelFault(
                "Global memory is accessed before the wait for the preceding kernel (griddepcontrol.wait)."
            )
        self.global_traffic_bytes += indices.size
        return self.memory, indices

    def resolve_shared_address(self, addresses, base):
        if ((addresses < _SHARED_START) | (addresses >= self.shared_end)).any():
            raise KernelFault(
                f"Access to shared memory is out of bounds: expected [{_SHARED_START}, {self.shared_end})."
            )
        return addresses + base
