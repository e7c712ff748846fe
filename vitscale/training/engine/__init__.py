"""The engine, which computes gradients and updates. Only this package touches DeepSpeed."""
