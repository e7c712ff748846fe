"""Training. To follow a step, start at trainer.py."""
