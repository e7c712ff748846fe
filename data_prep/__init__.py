"""From folders of images to checked, shuffled WebDataset shards."""

import vitscale  # noqa: F401  It makes the old names of moved modules importable.
