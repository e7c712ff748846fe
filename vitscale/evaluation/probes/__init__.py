"""The mathematics of the probes of frozen features."""
