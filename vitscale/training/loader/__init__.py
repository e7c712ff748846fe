"""The micro-batches of one rank, and the indexes that its node holds for them."""
