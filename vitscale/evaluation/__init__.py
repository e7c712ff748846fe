"""Running a trained model: evaluators, metrics, predictions and features."""
