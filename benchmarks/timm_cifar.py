"""The peer of accuracy.py: timm's ViT, optimizers, transforms and schedules, on the same shards."""

import argparse
import itertools
import json
import random
from functools import partial
from pathlib import Path

import timm.data
import timm.optim
import timm.scheduler
import torch
import webdataset

SETTINGS = {
    "optimizer": "muon",
    "lr": 3e-3,
    "epochs": 1.0,
    "batch_size": 128,
    "momentum": 0.95,
    "weight_decay": 0.05,
    "schedule": "cosine",
    "warmup_fraction": 0.1,
    "clip": 0.0,
    "patch_drop": 0.0,
    "seed": 0,
}


def batches(root: Path, split: str, size: int, seed: int | None = None) -> webdataset.WebDataset:
    """With a seed, one shuffled epoch."""
    transform = timm.data.create_transform(
        32, use_prefetcher=True, crop_pct=1.0, crop_mode="squash", interpolation="bilinear"
    )
    tars = sorted(map(str, root.glob(f"{split}/*.tar")))
    if seed is not None:
        random.Random(seed).shuffle(tars)
    samples = webdataset.WebDataset(tars, shardshuffle=False)
    if seed is not None:
        samples = samples.shuffle(5000, rng=random.Random(seed))
    decoded = samples.decode("pil", only=["jpg", "png", "cls"]).to_tuple("jpg;png", "cls")
    return decoded.map_tuple(transform, None).batched(size)


def normalised(pixels: object) -> torch.Tensor:
    return torch.as_tensor(pixels) / 127.5 - 1


def new_optimizer(model: torch.nn.Module, given: argparse.Namespace) -> torch.optim.Optimizer:
    groups = timm.optim.param_groups_weight_decay(
        model, given.weight_decay, model.no_weight_decay()
    )
    if given.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=given.lr, fused=True)
    muon = timm.optim.muon  # It orthogonalises in bf16, which most CPUs only emulate.
    muon.zeropower_via_newtonschulz = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
    options = {"momentum": given.momentum, "nesterov": True}
    return timm.optim.Muon(groups, given.lr, algo=given.optimizer, **options)


def train(model: torch.nn.Module, samples: int, given: argparse.Namespace) -> None:
    steps = round(given.epochs * samples / given.batch_size)
    optimizer = new_optimizer(model, given)
    kinds = {
        "cosine": timm.scheduler.CosineLRScheduler,
        "linear": partial(timm.scheduler.PolyLRScheduler, power=1),
    }
    schedule = kinds[given.schedule](
        optimizer,
        steps,
        warmup_t=round(given.warmup_fraction * steps),
        warmup_lr_init=1e-6,
        t_in_epochs=False,
    )
    stream = itertools.chain.from_iterable(
        batches(given.root, "train", given.batch_size, seed)
        for seed in itertools.count(1000 * given.seed)
    )
    for step, (pixels, labels) in enumerate(itertools.islice(stream, steps), 1):
        images = normalised(pixels)
        images = images.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3))
        torch.nn.functional.cross_entropy(model(images), torch.as_tensor(labels)).backward()
        if given.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), given.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step_update(step)


def top1(given: argparse.Namespace) -> float:
    manifest = json.loads((given.root / "manifest.json").read_text())
    torch.manual_seed(given.seed)
    size = {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 4, "num_heads": 4}
    model = timm.models.VisionTransformer(
        **size, num_classes=len(manifest["classes"]), patch_drop_rate=given.patch_drop
    )
    if given.weights.exists():
        model.load_state_dict(torch.load(given.weights, weights_only=True))
    else:
        train(model, manifest["splits"]["train"]["samples"], given)
        torch.save(model.state_dict(), given.weights)
    model.eval()
    with torch.inference_mode():
        hits = [
            model(normalised(pixels)).argmax(1) == torch.as_tensor(labels)
            for pixels, labels in batches(given.root, given.split, 128)
        ]
    return torch.cat(hits).double().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("split", help="the split to score")
    parser.add_argument("weights", type=Path, help="trained first, if the file does not exist")
    for name, default in SETTINGS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    print(top1(parser.parse_args()))
