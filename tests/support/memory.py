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
from vitscale.training.engine.zero import ZeroEngine


def storages(tensors):
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def alive():
    gc.collect()
    return [o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)]


def measure(words, group):
    job, before = plan(words, ranks=group.world.size), alive()
    model = ViT(job.model.architecture)
    engine = ZeroEngine(model, job.objective, job, group)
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

    for _ in range(2):
        with engine.training():
            for _ in range(job.layout.accumulation):
                engine.backward(engine(torch.randn(1, 3, 16, 16)).sum())
                found |= look()
            engine.step(job.recipe.train.lr, {}, None, {})
    engine.close()
    return found


if __name__ == "__main__":
    world = World.from_environment()
    group = Group(world, torch.device("cpu"), 300)
    file = Path(sys.argv[1])
    results = [measure(words, group) for words in json.loads(file.read_text())]
    file.with_name(f"memory-{world.rank}.json").write_text(json.dumps(results))
