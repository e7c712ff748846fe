"""Other libraries' weights: one file for each family, with both its import and its export."""
