"""The paper's few-shot linear probe. Pretraining runs it too, so it is in the library."""
