"""Measures the most bytes that a rank holds between the backward passes of a step."""

import gc
import json
import sys
from collections import Counter
from pathlib import Path

import torch

from tests.support.runs import plan
from vitscale.distributed.group import Group
from vitscale.distributed.world import World
from vitscale.models.vit import ViT
from vitscale.training.engine.state import TrainingState
from vitscale.training.engine.zero import Engine


def storages(tensors):
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def alive():
    gc.collect()
    return [o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)]


def measure(words, world):
    job, before = plan(words, ranks=world.size), alive()
    model = ViT(job.model.architecture)
    initial = model.state_dict()
    engine = Engine(model, job, torch.device("cpu"))
    TrainingState(engine, world, initial)
    del initial
    found = Counter()

    def look():
        parameters, state = list(model.parameters()), engine.optimizer.state
        weights = storages([*parameters, *(getattr(p, "ds_tensor", p) for p in parameters)])
        optimizer = storages([*state, *(t for kept in state.values() for t in kept.values())])
        everything = storages([*(p.grad for p in parameters if p.grad is not None), *alive()])
        others = everything.keys() - {*weights, *optimizer, *storages(before)}
        return Counter(
            weights=sum(weights.values()),
            optimizer=sum(optimizer[address] for address in optimizer.keys() - weights.keys()),
            gradients=sum(everything[address] for address in others),
        )

    for number in range(1, 2 * job.layout.accumulation + 1):
        is_last = number % job.layout.accumulation == 0
        engine.backward(engine(torch.randn(1, 3, 16, 16)).sum(), is_last)
        found |= look()
        engine.update(is_last)
    engine.close()
    return found


if __name__ == "__main__":
    world = World.from_environment()
    Group(world, torch.device("cpu"), 300)
    file = Path(sys.argv[1])
    results = [measure(words, world) for words in json.loads(file.read_text())]
    file.with_name(f"memory-{world.rank}.json").write_text(json.dumps(results))
