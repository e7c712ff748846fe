"""As a rank: restores each run, and saves it untrained as the next step."""

import json
import sys
from pathlib import Path

import torch

from tests.support.runs import plan
from vitscale.distributed.group import Group
from vitscale.distributed.world import World
from vitscale.models.vit import ViT
from vitscale.training.checkpoint.saving import Checkpoints
from vitscale.training.engine.zero import ZeroEngine

world, cpu = World.from_environment(), torch.device("cpu")
group = Group(world, cpu, 300)
for words in json.loads(Path(sys.argv[1]).read_text()):
    job = plan(words, ranks=world.size)
    state = ZeroEngine(ViT(job.model.architecture), job.objective, job, group).state
    checkpoints = Checkpoints(job, state, group, before_write=lambda: None)
    progress = checkpoints.restore()
    progress.step += 1
    checkpoints.save(progress)
    checkpoints.wait()
