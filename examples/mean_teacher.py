"""An objective: train.objective=examples.mean_teacher:MeanTeacher objective.decay=0.99"""

import copy
from collections.abc import Callable

import torch
from torch.nn import functional as F

from vitscale import api


class MeanTeacher(api.Supervised):
    """The model learns the labels, and to agree with its own moving average on another view."""

    saved = ("teacher", "centre")

    def __init__(self, setup: api.Setup, decay: api.Rate = 0.99, weight: float = 1) -> None:
        super().__init__(setup)
        self.decay, self.weight = decay, weight

    def build_model(self, starting_model: Callable[[], api.Classifier]) -> api.Classifier:
        model = starting_model()
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.centre = torch.zeros(model.config.classes)  # A running mean of the teacher's logits.
        return model

    def extra_views(self) -> list[api.View]:
        return [api.View(self.setup.architecture.resolution)]

    def loss(self, model: api.Model, batch: api.Batch) -> api.Outcome:
        logits, targets = model(batch.images, keep=batch.keep).float(), self.teacher(batch.views[0])
        agreement = F.cross_entropy(logits, (targets - self.centre).softmax(1))
        return api.Outcome(
            loss=self.label_loss(logits, batch) + self.weight * agreement,
            metrics={"agreement": agreement},
            statistics={"logits": targets.mean(0)},
        )

    def after_step(self, step: api.AppliedStep) -> None:
        self.centre = self.centre.lerp(step.statistics["logits"], 1 - self.decay)
        step.update_average(self.teacher, self.decay)
