"""The process group for distributed training, from the environment that `torchrun` or `accelerate launch` sets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from ..backends.pytorch.runner import select_torch_gpu
from ..errors import Refusal


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def broadcast_object[T](self, value: T) -> T:
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]

    def gather_objects[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values


@contextmanager
def init_distributed(device: str) -> Iterator[DistributedContext]:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and ":" in device:
        raise Refusal(
            f"--device {device} cannot be combined with WORLD_SIZE={world_size}: each process needs its own GPU. "
            "Use --device cuda, and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    gpu = select_torch_gpu(device)
    if gpu and world_size > 1:
        gpu = select_torch_gpu(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    if gpu:
        torch.cuda.set_device(gpu.index)
    if world_size > 1:
        distributed.init_process_group("nccl" if gpu else "gloo")
    try:
        yield DistributedContext(rank, world_size, torch.device(f"cuda:{gpu.index}" if gpu else "cpu"))
    finally:
        if world_size > 1:
            distributed.destroy_process_group()
