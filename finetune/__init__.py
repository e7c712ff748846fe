"""Transferring a trained model to new classes and a new resolution."""
