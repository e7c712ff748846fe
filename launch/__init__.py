"""How jobs start: the command line and the launch scripts."""
