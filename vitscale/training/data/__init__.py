"""The datasets of a recipe, and the samples that it trains and validates on."""
