import torch
from timm.loss import BinaryCrossEntropy
from torch.nn import functional as F

from vitscale.losses import sigmoid_loss, softmax_loss

LABELS = torch.tensor([[2, 0, 0], [0, 4, 0], [1, 3, 1]])
WEIGHTS = torch.tensor([[1, 0, 0], [1, 1, 0], [0.7, 0.7, 0.3]])
TARGETS = torch.tensor([[0, 0, 1, 0, 0], [1, 0, 0, 0, 1], [0, 1, 0, 0.7, 0]])
LOGITS = 8 * torch.randn(3, 5, generator=torch.Generator().manual_seed(0))


def test_the_sigmoid_loss_sums_over_classes():
    expected = F.binary_cross_entropy_with_logits(LOGITS, TARGETS, reduction="none").sum(1)
    torch.testing.assert_close(sigmoid_loss(LOGITS, LABELS, WEIGHTS), expected)


def test_the_softmax_loss_divides_an_image_among_its_labels():
    expected = F.cross_entropy(LOGITS, TARGETS / TARGETS.sum(1, keepdim=True), reduction="none")
    torch.testing.assert_close(softmax_loss(LOGITS, LABELS, WEIGHTS), expected)


def test_smoothing_is_torchs_and_timms():
    shares = TARGETS / TARGETS.sum(1, keepdim=True)
    expected = F.cross_entropy(LOGITS, shares, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(softmax_loss(LOGITS, LABELS, WEIGHTS, 0.2), expected)
    expected = BinaryCrossEntropy(smoothing=0.2, sum_classes=True)(LOGITS, LABELS[:, 0])
    torch.testing.assert_close(
        sigmoid_loss(LOGITS, LABELS[:, :1], WEIGHTS[:, :1].ceil(), 0.2).mean(), expected
    )


def test_the_sparse_sigmoid_loss_has_the_dense_ones_gradient():
    logits = LOGITS.clone().requires_grad_()
    dense = F.binary_cross_entropy_with_logits(logits, TARGETS, reduction="sum")
    sparse = sigmoid_loss(logits, LABELS, WEIGHTS).sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (sparse, dense)))


def test_class_weights_are_torchs():
    weights, shares = torch.tensor([0.5, 3, 1, 0, 20]), TARGETS / TARGETS.sum(1, keepdim=True)
    expected = F.cross_entropy(LOGITS, shares, weights, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(softmax_loss(LOGITS, LABELS, WEIGHTS, 0.2, weights), expected)
    each = F.binary_cross_entropy_with_logits(LOGITS, TARGETS, reduction="none", pos_weight=weights)
    torch.testing.assert_close(sigmoid_loss(LOGITS, LABELS, WEIGHTS, 0, weights), each.sum(1))
