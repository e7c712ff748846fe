"""This process's place in a job, from the variables that launchers set."""

import os
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class World:
    """This process's rank and the number of ranks, in the job and on its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @staticmethod
    def is_launched() -> bool:
        """Whether a launcher such as deepspeed, torchrun or accelerate started this process."""
        return "RANK" in os.environ and "WORLD_SIZE" in os.environ

    @classmethod
    def from_environment(cls) -> Self:
        if not cls.is_launched():
            return cls()
        env = os.environ
        local_size = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1
        return cls(
            int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(local_size)
        )

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def nodes(self) -> int:
        return -(-self.size // self.local_size)

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        available = len(os.sched_getaffinity(0))
        per_task = os.environ.get("SLURM_CPUS_PER_TASK")
        if per_task and os.environ.get("SLURM_STEP_NUM_TASKS") == str(self.size):
            return min(available, int(per_task))  # Each rank is a task, with cores of its own.
        # A launcher that binds each rank to some of its own cores has divided them already.
        shared = max(available, len(os.sched_getaffinity(os.getppid())))
        return max(1, min(available, shared // self.local_size))

    def loader_workers(self, device_type: str, wanted: int | None = None, needed: int = 16) -> int:
        """The number of loader workers.

        A GPU is fed by the spare cores. On a CPU, workers would only compete with the model.
        """
        if wanted is not None:
            return wanted
        return min(16, needed, max(1, self.cores - 1)) if device_type == "cuda" else 0
