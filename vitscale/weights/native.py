"""Reads a folder of vitscale's own weights as a model."""

from vitscale.console import log
from vitscale.errors import first_few
from vitscale.models.classifier import Classifier
from vitscale.models.kinds import model_type
from vitscale.storage.locations import Location
from vitscale.weights.description import OBJECTIVE, Description, ModelInfo
from vitscale.weights.tensors import read_tensors


def read_model(folder: Location, description: Description) -> tuple[Classifier, ModelInfo]:
    tensors = {}
    for file in description.weight_files:
        tensors.update(read_tensors(folder, file))
    if unused := [name for name in tensors if name.startswith(OBJECTIVE)]:
        log.info("Left out what only the pretraining objective uses: %s", first_few(unused))
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    shape = description.model.architecture
    return model_type(shape).from_weights(shape, tensors).eval(), description.model
