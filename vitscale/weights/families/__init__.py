"""Other libraries' weights: one file for each, with both its import and its export."""
