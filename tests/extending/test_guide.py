"""The code in docs/extending.md."""

import re

from tests.support.runs import CHECKOUT, metrics, small, train


def test_its_examples_train_together(module, dataset):
    page = (CHECKOUT / "docs/extending.md").read_text()
    module("".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    names = ["train.loss=mine:focal", "loss.gamma=1.5", "augment.transform=mine:invert"]
    names += ["eval.evaluator=mine:feature_norm,mine:OtherSite", f"evaluator.data={dataset}"]
    names += ["train.objective=mine:Calm", "train.callback=mine:SmoothedLoss"]
    names += ["train.optimizer=torch.optim:RMSprop", "optimizer.alpha=0.9", "train.lr=0.001"]
    train(small(dataset, "run", *names))
    start, first, *_, last = metrics("run")
    assert start["eval_other_feature_norm"] > 1
    assert last["loss"] < first["loss"]
    assert last["train_drift"] > 0 and last["eval_feature_norm"] > 1
    assert last["eval_other_feature_norm"] == last["eval_feature_norm"]  # The split is the same.
    assert last["loss"] < last["smoothed_loss"] < first["loss"]
