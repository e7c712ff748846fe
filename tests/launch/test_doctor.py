import json
from operator import call
from types import SimpleNamespace

import pytest
import torch

from tests.support.runs import free_port, small
from vitscale.config.recipes import load_recipe
from vitscale.distributed.world import World
from vitscale.tools import doctor, fabric


def statuses(out):
    return {finding["check"]: finding["status"] for finding in json.loads(out)}


def test_a_healthy_machine_passes_and_is_left_as_it_was(cli, dataset, tmp_path):
    out = cli("doctor", *small(dataset, "runs/new", "tracking.enabled=true"), "--json").out
    expected = dict.fromkeys(("versions", "network", "data", "run folder", "MLflow"), "ok")
    assert statuses(out) == expected | {"devices": "note"}
    assert not list(tmp_path.iterdir())


def test_each_failure_comes_with_a_remedy(cli, tmp_path):
    (tmp_path / "file").write_text("")
    tracker = ["tracking.enabled=true", f"tracking.uri=http://me:hunter2@127.0.0.1:{free_port()}"]
    out = cli("doctor", *small("nowhere", "file/run", *tracker), "--json", expect=1).out
    failed = [finding for finding in json.loads(out) if finding["status"] == "fail"]
    assert [finding["check"] for finding in failed] == ["data", "run folder", "MLflow"]
    assert all(finding["remedy"] for finding in failed)
    assert "hunter2" not in out


def test_it_needs_no_arguments(cli):
    assert "Add data.root" in cli("doctor").out


@pytest.mark.parametrize(("gigabits", "status"), [(25, "fail"), (400, "ok")])
def test_the_network_is_judged_by_what_the_recipe_sends(monkeypatch, gigabits, status):
    """Two nodes of H100s, of which only the measurements are made up."""
    monkeypatch.setattr(doctor, "bus_bandwidth", lambda group: gigabits * 1e9 / 8)
    monkeypatch.setattr(fabric, "peak_flops", lambda *_: 989e12)
    group = SimpleNamespace(world=World(0, 16, 0, 8), device=torch.device("cpu"), on_leader=call)
    recipe = load_recipe("l16_i21k", ["train.precision=bf16"])
    found = doctor._network(recipe, group, 16)
    assert (found.status, "InfiniBand" in found.remedy) == (status, status == "fail")
    assert doctor._network(recipe, group, 512).status == "fail"
