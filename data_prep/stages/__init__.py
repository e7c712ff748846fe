"""The stages of sharding, in order: scan, check, plan, write and commit."""
