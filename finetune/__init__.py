"""Transferring a trained model to new classes and a new resolution."""

import vitscale  # noqa: F401  It makes the old names of moved modules importable.
