"""Label files, and the numbering of classes."""
