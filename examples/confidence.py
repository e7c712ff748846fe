"""An evaluator: eval.evaluator=examples.confidence:confidence evaluator.threshold=0.9"""

import torch

from vitscale.api import Inference, Share, SplitReader


def confidence(inference: Inference, samples: SplitReader, threshold: Share = 0.9) -> dict:
    """The mean top probability, and the fraction of images for which it passes `threshold`."""
    totals = torch.zeros(3, device=inference.device)
    for batch, logits in inference.outputs(samples, "logits"):  # This rank's share.
        best = logits.softmax(1).amax(1)[batch.weights.any(1)]  # A damaged image has no weight.
        totals += torch.stack([torch.ones_like(best), best, best > threshold]).sum(1)
    count, probability, confident = inference.summed(totals).tolist()
    return {"confidence": probability / count, "confident": confident / count}
