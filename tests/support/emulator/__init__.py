"""Runs the PTX that Triton compiled, on the CPU, with every thread of every block in lockstep.

It checks what the interpreter cannot: Triton's layouts, shared-memory swizzles and tensor-core operands, and that each
access is aligned, in bounds and after the dependent-launch wait. It is not a GPU run: it does not cover races, the
output of ptxas, or the tensor memory of sm_100.
"""

import numpy as np

from . import arithmetic, matrices, transfers
from .machine import KernelFault, Machine
from .parser import parse_ptx

__all__ = ["KernelFault", "run"]

_HANDLERS = arithmetic.HANDLERS | matrices.HANDLERS | transfers.HANDLERS
_SYNC_OPCODES = ("bar.", "fence.", "cp.async.commit", "cp.async.wait", "wgmma.fence", "wgmma.commit", "wgmma.wait")
"""These are no-ops, since threads run in lockstep and every copy completes immediately."""


def run_ptx(ptx, grid, threads_per_block, shared_bytes, arguments):
    """Run `ptx` with `arguments`: integers, or arrays to modify in place. Return the global bytes read and written."""
    instructions, labels = parse_ptx(ptx)
    machine = Machine(grid, threads_per_block, shared_bytes, arguments)
    machine.may_access_global = "griddepcontrol.wait" not in ptx
    program_counter = 0
    with np.errstate(all="ignore"):
        while (instruction := instructions[program_counter]).name != "ret":
            program_counter += 1
            machine.set_predicate(instruction.predicate)
            if instruction.name == "bra":
                if machine.active.all():
                    program_counter = labels[instruction.operands[0]]
                elif machine.active.any():
                    raise NotImplementedError("Divergent branches are not supported.")
            elif instruction.name == "griddepcontrol":
                machine.may_access_global |= "wait" in instruction.modifiers
            elif not instruction.opcode.startswith(_SYNC_OPCODES):
                _HANDLERS[instruction.name](machine, instruction)
    machine.copy_to_arguments()
    return machine.global_traffic_bytes
