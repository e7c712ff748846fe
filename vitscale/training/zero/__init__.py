"""Everything that touches DeepSpeed."""
