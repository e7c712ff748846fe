"""From folders of images to checked, shuffled WebDataset shards."""
