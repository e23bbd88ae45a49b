"""Muon, the optimizer that updates convolution filters during distillation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from errnet_trt.training.pruning.muon import Muon, orthogonalize_matrix

dimensions = st.integers(2, 40)


@settings(deadline=None, derandomize=True, database=None, max_examples=30)
@given(
    st.integers(0, 2**32), dimensions, dimensions, st.floats(-9, 6), st.sampled_from([torch.float32, torch.bfloat16])
)
def test_orthogonalization_preserves_singular_vectors_and_normalizes_singular_values(
    seed, row_count, column_count, magnitude, dtype
):
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.normal(size=(row_count, column_count)), full_matrices=False)
    matrix = left * rng.uniform(0.1, 1, len(right)) * 10**magnitude @ right
    projected = left.T @ orthogonalize_matrix(torch.tensor(matrix).float(), dtype).float().numpy() @ right.T
    assert projected.diagonal().min() > 0.6 and projected.diagonal().max() < 1.3
    np.testing.assert_allclose(projected, np.diag(projected.diagonal()), atol=0.1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_step_descends_by_the_learning_rate_and_skips_zero_gradients(layout):
    torch.manual_seed(0)
    filters, zero_gradient_filters, head, bias = (
        torch.zeros(shape) for shape in ((16, 8, 3, 3), (4, 4, 1, 1), (1, 16, 3, 3), (16,))
    )
    filters = filters.contiguous(memory_format=layout)
    filters.grad, head.grad, bias.grad = (1000 * torch.randn_like(tensor) for tensor in (filters, head, bias))
    filters.grad[:, :, 0], zero_gradient_filters.grad = 0, torch.zeros_like(zero_gradient_filters)
    Muon([filters, zero_gradient_filters, head, bias], 0.01, torch.float32).step()
    assert float(filters.square().mean().sqrt()) == pytest.approx(0.2 * 0.01, rel=0.3)
    assert torch.cosine_similarity(filters.flatten(), filters.grad.flatten(), 0) < -0.85
    assert not any(tensor.any() for tensor in (filters[:, :, 0], zero_gradient_filters, head, bias))
