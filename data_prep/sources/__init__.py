"""Lists and reads folders, archives, parquet files and WebDataset shards."""
