"""This process's rank in a torchrun job. Without torchrun, it is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from radial_attn.parallel.job import join_job

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    local_rank: int = 0
    count: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        if "RANK" not in os.environ:
            return cls()
        return cls(
            *(int(os.environ.get(name, unset)) for name, unset in (("RANK", 0), ("LOCAL_RANK", 0), ("WORLD_SIZE", 1)))
        )

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes and prints."""
        return self.rank == 0 or self.count == 1

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Join the process group. On an error this skips the final barrier, so that torchrun ends the other ranks."""
        if self.count > 1:
            join_job()
        yield
        if self.count > 1:
            dist.barrier()
            dist.destroy_process_group()

    def from_leader(self, value: T) -> T:
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]
