"""A run's folder, lock, metrics and MLflow mirror. Only this package knows the folder's layout."""
