"""Evaluators, which commands and training runs both call. Creating one imports no torch."""
