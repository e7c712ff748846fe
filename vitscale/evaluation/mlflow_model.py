"""The script that MLflow runs to load a logged model."""

import itertools
from typing import Any

import mlflow
import pandas as pd
import torch

from vitscale.data.images import BadImageError
from vitscale.data.whole_images import open_whole_image
from vitscale.evaluation.loaded import Preprocess
from vitscale.evaluation.predict.predictor import best_labels
from vitscale.storage.locations import Location
from vitscale.weights.description import Description
from vitscale.weights.native import read_model

_BATCH, _TOP = 32, 5


class ImageClassifier(mlflow.pyfunc.PythonModel):
    """Maps a column `image` of files' bytes to each one's best label and five best labels."""

    def load_context(self, context: Any) -> None:
        folder = Location.of(context.artifacts["weights"])
        self.model, info = read_model(folder, Description.read(folder))
        self.preprocess = Preprocess(info)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model.to(self.device)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        images, rows = itertools.starmap(self._prepared, enumerate(model_input["image"])), []
        while batch := list(itertools.islice(images, _BATCH)):
            with torch.no_grad():
                logits = self.model(torch.stack(batch).to(self.device))
            for best in best_labels(logits, self.preprocess.info, _TOP):
                labels, probs = ([each[key] for each in best] for key in ("label", "probability"))
                rows.append((labels[0], probs[0], labels, probs))
        return pd.DataFrame(rows, columns=["label", "probability", "labels", "probabilities"])

    def _prepared(self, row: int, data: bytes) -> torch.Tensor:
        try:
            return self.preprocess(open_whole_image(data))
        except BadImageError as error:
            message = f"The image in row {row} cannot be read: {error}"
            raise mlflow.MlflowException.invalid_parameter_value(message) from None


mlflow.models.set_model(ImageClassifier())
