"""Running a trained model: accuracy, few-shot probes, features and predictions."""
