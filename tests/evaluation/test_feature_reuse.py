"""Stored features belong to a model's settings as well as to its tensors."""

import json
import shutil
from pathlib import Path


def test_the_same_tensors_with_other_heads_give_other_features(cli, trained, dataset):
    file = shutil.copytree(trained / "final", Path("weights")) / "model.json"
    cli("embed", "weights", dataset, "out")
    cli("embed", "weights", dataset, "out")
    content = json.loads(file.read_text())
    content["model"]["architecture"]["heads"] = 4
    file.write_text(json.dumps(content))
    assert "heads 2 then, 4 now" in cli("embed", "weights", dataset, "out", expect=2).err
