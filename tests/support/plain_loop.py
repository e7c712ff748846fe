"""A job's batches and schedule in a plain PyTorch loop, for comparing optimizers."""

import torch
from torch.nn import functional as F

from vitscale.training.loader.batches import training_batches
from vitscale.training.optim.schedule import learning_rate


def backward_passes(job, model, clip=None):
    """Leaves each step's gradients in the model, and yields that step's learning rate."""
    for step, batch in enumerate(training_batches(job, 0, 0, 0, torch.device("cpu")), 1):
        model.zero_grad()
        F.cross_entropy(model(batch.images), batch.labels[:, 0]).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        yield learning_rate(step, job.steps, job.warmup_steps, job.recipe.train)
