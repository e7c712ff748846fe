"""Turns folders of images into checked, shuffled WebDataset shards."""
