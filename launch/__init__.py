"""How jobs start: the command line and the launch scripts."""

import vitscale  # noqa: F401  It makes the old names of moved modules importable.
