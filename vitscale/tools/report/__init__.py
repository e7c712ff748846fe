"""Looking inside a model: the figures of Section 4.5, and the report that shows them."""
