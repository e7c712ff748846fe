"""The checks that a job passes before it starts."""
