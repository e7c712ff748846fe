"""The library under the stages: models, data loading, the training loop and weights."""

from vitscale import moved

__version__ = "0.1.0"

moved.install()
