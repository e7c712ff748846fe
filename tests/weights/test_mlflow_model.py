import json
import os
import sys
import time
from importlib.metadata import distribution

import pytest
from mlflow import MlflowClient
from packaging.requirements import Requirement

from tests.support.relay import serving
from tests.support.runs import BIN, execute, rewind, small, train
from vitscale.runs import tracking

pytestmark = pytest.mark.slow

USER = """
import importlib.util, json, sys, mlflow, pandas
assert not any(map(importlib.util.find_spec, ["vitscale", "deepspeed", "omegaconf"]))
model = mlflow.pyfunc.load_model("models:/colours/1")
import vitscale
assert "artifacts" in vitscale.__file__ or "tmp" in vitscale.__file__, vitscale.__file__
files = [open(name, "rb").read() for name in sys.argv[1:]]
print(model.predict(pandas.DataFrame({"image": files})).to_json(orient="records"))
"""


def only_these_packages(requirements, site):
    """A site-packages as pip would make it from the file, but linked to what is installed."""
    wanted, seen = list(map(Requirement, requirements.read_text().split())), set()
    site.mkdir()
    for requirement in wanted:
        package = distribution(requirement.name)
        assert requirement.specifier.contains(package.version, prereleases=True), requirement
        if (key := (package.name, *sorted(requirement.extras))) in seen:
            continue
        seen.add(key)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            if not needed.marker or any(map(needed.marker.evaluate, extras)):
                wanted.append(needed)
    return site


def test_a_logged_model_labels_images_as_predict_does(cli, dataset, images, tmp_path):
    train(small(dataset, "run", "tracking.enabled=true", "train.average=0.5"))
    said = execute([BIN / "vitscale", "log-model", "run/averaged", "--register=colours"])
    assert said.stdout.startswith("models:/") and said.stdout.count("\n") == 1
    files = [next(images.glob(f"val/{name}/*")) for name in ("red", "blue")]
    (pins,) = tmp_path.rglob("requirements.txt")
    environment = os.environ | {"PYTHONPATH": str(only_these_packages(pins, tmp_path / "site"))}
    found = json.loads(execute([sys.executable, "-S", "-c", USER, *files], env=environment).stdout)
    expected = json.loads(cli("predict", "run/averaged", *files, "--json").out)
    assert [row["label"] for row in found] == ["red", "blue"]
    for row, result in zip(found, expected, strict=True):
        assert row["probabilities"] == pytest.approx(
            [p["probability"] for p in result["predictions"]], abs=1e-6
        )
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("vitscale").experiment_id])
    assert client.get_model_version("colours", 1).run_id == run.info.run_id
    assert not list(tmp_path.rglob("*.pkl"))


def test_only_a_finished_run_is_logged(cli, trained, tmp_path):
    unfinished = rewind(trained, tmp_path / "copy", 10)
    assert "not a finished run" in cli("log-model", unfinished, expect=2).err


def test_it_waits_longer_for_the_server_than_training_does(cli, trained, monkeypatch):
    def answer_late(request):
        time.sleep(1.5)
        return 403, {}, b"a late answer"

    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
    monkeypatch.setattr(tracking, "_REQUEST_SECONDS", 1)
    with serving(answer_late) as uri:
        assert "a late answer" in cli("log-model", trained, f"--tracking-uri={uri}", expect=1).err
