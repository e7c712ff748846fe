"""Runs a model over stored samples, each once, on any number of ranks."""

import os
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.console import log, progress
from vitscale.data.feed import Feed
from vitscale.data.loader import Batch, device_batches
from vitscale.data.order import evaluation_batches, stored_order
from vitscale.data.reader import SplitReader
from vitscale.data.transforms import EvalTransform
from vitscale.data.workers import Workers
from vitscale.distributed.devices import pick_device
from vitscale.distributed.world import World
from vitscale.errors import DamagedFileError
from vitscale.models.classifier import Classifier, Output
from vitscale.weights.description import ModelInfo


@dataclass(frozen=True)
class Inference:
    """Runs a model over stored samples. Collective: every rank must call it alike."""

    model: Callable[..., Tensor]
    info: ModelInfo
    world: World
    device: torch.device
    batch_size: int
    workers: int | Workers
    between_batches: Callable[[], None] | None = None  # If given, it stands in for a progress bar.
    precision: str = "fp32"
    skips_damaged: bool = True  # A long run outlives a damaged sample, but a command stops at it.

    @classmethod
    def on_devices(
        cls,
        model: Classifier,
        info: ModelInfo,
        batch_size: int = 128,
        workers: int | None = None,
        precision: str = "fp32",
    ) -> Self:
        """Prepares the model on this process's device, as a rank if a launcher started it."""
        from accelerate import Accelerator, InitProcessGroupKwargs

        world = World.from_environment()
        device = pick_device(world)
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # Or it warns.
        if not World.is_launched():
            os.environ.pop("LOCAL_RANK", None)  # Training sets it; accelerate would look for ranks.
        # Ranks meet only at the end, and one with less to do may have waited for hours.
        long_timeout = InitProcessGroupKwargs(backend=None, timeout=timedelta(days=1))
        accelerator = Accelerator(
            cpu=device.type == "cpu",
            mixed_precision="no" if precision == "fp32" else precision,
            kwargs_handlers=[long_timeout] if world.size > 1 else [],
        )
        prepared = accelerator.prepare_model(model.eval(), evaluation_mode=True)
        workers = world.loader_workers(device.type, workers)
        sizes = batch_size, workers
        return cls(prepared, info, world, device, *sizes, precision=precision, skips_damaged=False)

    @torch.no_grad()
    def outputs(
        self, reader: SplitReader, output: Output, spans: list[range] | None = None
    ) -> Generator[tuple[Batch, Tensor], None, None]:
        """Yields each batch and its outputs, for this rank's share of the samples or its `spans`.

        A damaged sample has no weight.
        """
        if spans is None:
            spans = evaluation_batches(
                len(reader), self.batch_size, self.world.rank, self.world.size
            )
        feed = Feed(reader, stored_order, EvalTransform.of(self.info))
        batches = device_batches(
            feed, iter(spans), self.batch_size, self.workers, self.info.preprocessing, self.device
        )
        bar = progress("images", sum(map(len, spans)), shown=self.between_batches is None)
        with closing(batches), bar as advance:
            for batch in batches:
                for place in batch.damaged.values():
                    if not self.skips_damaged:
                        raise DamagedFileError(
                            f"{place[0].upper()}{place[1:]} is damaged. Restore the file, and run "
                            f"the command again. To find all damage: vitscale verify {reader.root}"
                        )
                    log.warning("Damaged, and not counted: %s", place)
                # Under ZeRO-3 a rank with nothing left must still join the others' forward pass.
                images, count = batch.images, len(batch.images)
                images = images if count else images.new_zeros(1, *images.shape[1:])
                yield batch, self.model(images, output=output)[:count].float()
                advance(count)
                if self.between_batches:
                    self.between_batches()

    def summed(self, values: Tensor) -> Tensor:
        """Sums a tensor over the ranks, in place."""
        if self.world.size > 1:
            dist.all_reduce(values)
        return values


def readable_rows(batch: Batch) -> Tensor:
    """A mask that is false for damaged samples. Labels cannot tell: an image may have none."""
    readable = torch.ones(len(batch.positions), dtype=torch.bool, device=batch.labels.device)
    for position in batch.damaged:
        readable[position - batch.positions.start] = False
    return readable
