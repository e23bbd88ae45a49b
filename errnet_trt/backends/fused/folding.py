"""Folds an INT8 output's scale into the constants of its expression, to requantize in fewer instructions."""

from dataclasses import replace

import numpy as np

from .program import Buffer, Expression, View

_INT8_MAX = 127


def get_constant(expression: Expression) -> np.ndarray | None:
    """Return the constant's values if `expression` is a load of a constant, else `None`."""
    return expression[1].buffer.data if expression[0] == "load" else None


def _can_absorb_scale(expression: Expression) -> bool:
    """Return whether `expression` can be scaled without an extra instruction."""
    operator, *operands = expression
    if operator in ("relu", "channels", "prelu"):
        return _can_absorb_scale(operands[0])
    if operator == "mul":
        return any(map(_can_absorb_scale, operands))
    if operator in ("add", "sub"):  # One multiply merges with the add into a fused multiply-add.
        return all(map(_can_absorb_scale, operands)) or any(get_constant(operand) is not None for operand in operands)
    return get_constant(expression) is not None


def _scale_expression(expression: Expression, factor: float) -> Expression:
    """Return `expression` × `factor`. `factor` must be positive."""
    operator, first, *rest = expression if _can_absorb_scale(expression) else (None, None)
    if operator is None:
        return "mul", expression, ("load", View.from_constant(np.full((1, 1, 1), factor, np.float32)))
    if operator == "load":
        data = (first.buffer.data.astype(np.float64) * factor).astype(np.float32)
        return "load", replace(first, buffer=Buffer(data.dtype, data.size, data))
    if operator in ("add", "sub"):
        return operator, _scale_expression(first, factor), _scale_expression(rest[0], factor)
    if operator == "mul" and (get_constant(rest[0]) is not None or not _can_absorb_scale(first)):
        return operator, first, _scale_expression(rest[0], factor)
    return operator, _scale_expression(first, factor), *rest


def fold_quantization(expression: Expression) -> Expression:
    """`expression` must be stored as INT8. A final ReLU and the clamp become one saturating instruction."""
    factor = get_constant(expression[2]) if expression[0] == "mul" else None
    if factor is None or factor.size > 1 or not factor.item() > 0:
        return expression
    if expression[1][0] == "relu":
        return "levels", _scale_expression(expression[1][1], factor.item() / _INT8_MAX)
    return _scale_expression(expression[1], factor.item())
