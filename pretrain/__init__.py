"""Training from scratch."""

import vitscale  # noqa: F401  It makes the old names of moved modules importable.
