"""Estimates what a run will cost, for `vitscale plan`."""
