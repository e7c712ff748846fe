"""Many runs of one recipe: which they are, how they start, and how they compare."""
