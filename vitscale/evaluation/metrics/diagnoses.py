"""Reasons not to take a model's scores at face value."""

from vitscale.errors import escaped
from vitscale.evaluation.metrics.assessment import Assessment

_NEARLY_ALL = 0.9  # Of the predictions.
_NEGLECTED = 0.2  # The other classes are predicted less than this share of the times they occur,
_LEAST_OTHERS = 5  # and occur often enough for that to mean something.

SOFTMAX_FOR_MANY_LABELS = (
    "The dataset is multi-label, but a softmax gives at most one label a probability above one "
    "half. Train with train.loss=sigmoid, which predicts each label on its own."
)


def diagnoses(found: Assessment, activation: str) -> list[str]:
    warnings = []
    if found.multi_label and activation == "softmax":
        warnings.append(SOFTMAX_FOR_MANY_LABELS)
    if warning := collapse(found):
        warnings.append(warning)
    return warnings


def collapse(found: Assessment) -> str | None:
    """A warning if the model predicts nearly one class, although the images have others."""
    classes = found.classes
    top, predictions = classes.predicted.argmax(), classes.predicted.sum()
    others = classes.images.sum() - (classes.images[top] if predictions else 0)
    predicted_others, count = predictions - classes.predicted[top], len(found.numbers)
    if others < _LEAST_OTHERS or predicted_others >= _NEGLECTED * others:
        return None
    if classes.predicted[top] < _NEARLY_ALL * predictions:
        return None
    answer = "no label for any image"
    if predictions:
        answer = (
            f"nearly one class: {escaped(found.names[top])} for "
            f"{classes.predicted[top] / count:.1%} of the images, although "
            f"{classes.images[top] / count:.1%} have that label"
        )
    return (
        f"The model predicts {answer}. Its balanced accuracy is "
        f"{found.scores()['balanced_accuracy']:.1%}. Train for longer or at another learning rate, "
        "or, if the classes are imbalanced, try data.balance=1 or train.class_weights=balanced."
    )
