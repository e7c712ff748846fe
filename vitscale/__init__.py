"""The library under the stages: models, data loading, the training loop and weights."""

__version__ = "0.1.0"
