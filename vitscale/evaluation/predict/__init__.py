"""`vitscale predict` for folders, archives and datasets."""
