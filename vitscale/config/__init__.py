"""The recipe schema, loading recipes, and the users' code that they name."""
