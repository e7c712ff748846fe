"""`vitscale bench`: real training steps, timed, with nothing saved."""
