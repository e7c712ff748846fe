"""A run goes on with changed code only if that very code is accepted."""

import json
import re
from pathlib import Path

import pytest

from tests.support.runs import plan, small, train
from vitscale.config.code import code_digest, code_sources
from vitscale.config.recipes import load_recipe
from vitscale.errors import UserError

LOSS = "def f(logits, labels, weights, smoothing{}):\n  return {}\n"
SOFTMAX = "losses.softmax_loss(logits, labels, weights, smoothing)"
FLAT = "train.schedule=constant", "train.warmup_steps=1"


def accepting(words):
    with pytest.raises(UserError, match="The code in mine has changed") as refusal:
        plan(words)
    return re.search(r"run\.accept_code=\w+", str(refusal.value))[0]


def test_the_users_imports_are_followed_and_libraries_are_not(module):
    files = {
        "kit/__init__.py": "",
        "kit/a.py": "from . import b\nfrom .inner.c import x",
        "kit/b.py": "import json, yaml",
        "kit/inner/c.py": "from ..d import x",
        "kit/d.py": "x = 1",
        "kit/unused.py": "",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    module("def later(): import kit.a, absent\n" + LOSS.format("", SOFTMAX))
    recipe = load_recipe("tiny", ["train.loss=mine:f", "train.optimizer=torch.optim:RMSprop"])
    assert list(code_sources(recipe)) == ["kit", "kit.a", "kit.b", "kit.d", "kit.inner.c", "mine"]
    digests = [code_digest(recipe)]
    for text in ("x = (1)  # The same.", "x = 2"):
        Path("kit/d.py").write_text(text)
        digests.append(code_digest(recipe))
    assert digests[0] == digests[1] != digests[2]
    assert code_digest(load_recipe("tiny")) is None


@pytest.mark.slow
def test_each_change_is_accepted_on_its_own_and_a_new_setting_is_then_fixed(module, dataset):
    def words(steps, *more):
        return small(dataset, "run", "train.loss=mine:f", *FLAT, f"train.steps={steps}", *more)

    module(first := LOSS.format("", SOFTMAX))
    train(words(1))
    module(LOSS.format(", scale: float = 1", f"scale * {SOFTMAX}"))
    accepted = accepting(words(1))
    train(words(2, accepted))
    plan(words(3))
    with pytest.raises(UserError, match=r"loss\.scale: 1\S* there, -5\.0 now"):
        plan(words(3, "loss.scale=-5"))
    module(first)
    assert accepting(words(3, accepted)) != accepted

    # A release recorded no digests, and its copies of the modules serve instead.
    record = Path("run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"code": {}}))
    plan(words(3))
    module(LOSS.format("", f"2 * {SOFTMAX}"))
    accepting(words(3))


def test_an_objective_that_reads_the_length_is_not_lengthened(cli, module, dataset):
    module("""
        class O(api.Supervised):
            def loss(self, model, batch): return super().loss(model, batch) / batch.steps
    """)
    words = small(dataset, "run", "train.objective=mine:O", *FLAT)
    train([*words, "train.steps=2"])
    said = cli("pretrain", *words, "train.steps=4", expect=2).err
    assert "may depend on the run's length" in said and "fork=" in said
