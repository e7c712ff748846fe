"""Users' own files: folders, archives, parquet tables and WebDataset tars."""
