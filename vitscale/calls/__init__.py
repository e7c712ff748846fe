"""The commands as Python functions, which `vitscale.api` offers."""
