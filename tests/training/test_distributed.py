"""Gradient averaging across processes. `torchrun` runs this file as the worker script."""

import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from errnet_trt.datasets.synthetic import generate_synthetic_image
from errnet_trt.training.data import compute_boundary
from errnet_trt.training.distributed import DistributedContext, init_distributed
from errnet_trt.training.loop import Trainer
from errnet_trt.training.recipe import Recipe
from tests.support.narrow import create_narrow_network


def compute_first_moments(context, batch_index, network_seed):
    """Run one training step, and return Adam's flattened first moments, which are then 0.1 times the gradients."""
    torch.manual_seed(network_seed)
    trainer = Trainer(create_narrow_network("paper"), Recipe(amp=False), context)
    scenes = [generate_synthetic_image(2 * batch_index + offset) for offset in range(2)]
    batch = np.stack([np.dstack([pixels, 255 * mask, 255 * compute_boundary(mask)]) for pixels, mask in scenes])
    trainer.run_step(torch.from_numpy(batch.astype(np.uint8)), 96)
    return torch.cat([state["exp_avg"].flatten() for state in trainer.get_state()["optimizer"]["state"].values()])


@pytest.mark.full
def test_gradients_are_averaged_across_processes():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    process = subprocess.run([sys.executable, *launcher.split(), __file__], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    single_process = DistributedContext(0, 1, torch.device("cpu"))
    local_moments = [compute_first_moments(single_process, rank, network_seed=0) for rank in range(2)]
    expected = torch.stack(local_moments).mean(0)
    assert (local_moments[0] - expected).norm() > 0.2 * expected.norm()
    for rank in range(2):
        assert (torch.load(f"rank-{rank}.pt") - expected).norm() < 0.02 * expected.norm()


if __name__ == "__main__":
    with init_distributed("cpu") as context:  # The seeds differ, so rank 0's initial weights must be broadcast too.
        torch.save(compute_first_moments(context, context.rank, network_seed=context.rank), f"rank-{context.rank}.pt")
