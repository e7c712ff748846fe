import itertools
import json

import pytest
import torch

from tests.support.runs import on_ranks, small
from vitscale.config.recipes import load_recipe
from vitscale.models.resnet import ResNet
from vitscale.models.vit import ViT
from vitscale.tools.plan.workload import workload
from vitscale.training.blocks import speed_up_blocks
from vitscale.training.phases import phases


@pytest.mark.slow
def test_state_bytes_are_within_10_percent_of_two_real_ranks(cli, dataset, tmp_path):
    size = ["model.width=384", "model.depth=3", "train.batch_size=4", "train.micro_batch_size=1"]
    layouts = [*itertools.product((1, 2, 3), ("fp32", "bf16"), ["adamw"]), (2, "bf16", "sgd")]
    keys = ("train.zero_stage", "train.precision", "train.optimizer")
    runs = [small(dataset, "run", *size, *map("{}={}".format, keys, layout)) for layout in layouts]
    on_ranks(2, runs, tmp_path, "tests.support.memory")
    for rank in (0, 1):
        measured = json.loads((tmp_path / f"memory-{rank}.json").read_text())
        for layout, words, found in zip(layouts, runs, measured, strict=True):
            facts = json.loads(cli("plan", *words, "--gpus-per-node=2", "--json").out)
            planned = {key: facts["zero"][str(layout[0])][key] for key in found}
            print(rank, layout, {key: round(planned[key] / found[key], 3) for key in found})
            assert len(found) == 3
            assert planned == pytest.approx(found, rel=0.1), layout


def kept_bytes(model, images):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(images)
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())


def test_activation_bytes_are_what_autograd_keeps():
    recipe = load_recipe("s16_plain_i1k", ["train.precision=fp32"])
    work = workload(recipe, None, None)
    kept = kept_bytes(ViT(work.model), torch.zeros(1, 3, 224, 224))
    assert work.memory.activation_bytes == pytest.approx(kept, rel=0.05)


@pytest.mark.parametrize("recompute", ["false", "true"])
@pytest.mark.slow
def test_a_resnets_bytes_are_what_autograd_keeps(recompute):
    settings = ["train.precision=fp32", f"train.activation_checkpointing={recompute}"]
    recipe = load_recipe("r50x1_i21k", [*settings, "model.resolution=128"])
    work = workload(recipe, None, None)
    speed_up_blocks(model := ResNet(work.model), recipe.train, torch.device("cpu"))
    copies = work.memory.state_bytes(1, 1)["weights"] - 4 * work.model.parameters
    one, two = (kept_bytes(model, torch.zeros(count, 3, 128, 128)) for count in (1, 2))
    assert copies == pytest.approx(2 * one - two, abs=1e6)
    # It errs upwards, and has room for the unit that is being recomputed.
    assert 1 < work.memory.activation_bytes / (two - one) < (1.6 if recompute == "true" else 1.2)


def test_dropping_patches_spares_a_hybrids_resnet_nothing():
    recipe = load_recipe("r50_b16_i21k", ["train.patch_drop=0.5"])
    cheap, full = phases(recipe.train, workload(recipe, None, None).model, 10)
    assert (cheap.flops, full.flops) == pytest.approx((75e9, 129.5e9), rel=0.02)


def test_gpu_hours_by_hand(cli):
    facts = json.loads(cli("plan", "l16_i21k", "--gpus-per-node=1", "--mfu=0.5", "--json").out)
    assert facts["parameters"] == 304_326_632 + 1025 * (1024 + 20_841)
    assert facts["gpu_hours"] == pytest.approx(
        90 * 14_197_122 * 369.5e9 / 494.5e12 / 3600, rel=1e-3
    )
    assert [row["gpus"] for row in facts["scaling"]] == [8, 16, 32, 64, 128, 256, 512, 1024]


def test_a_model_too_large_for_the_card_is_said_to_be(cli):
    out = cli("plan", "h14_i21k", "--gpu=V100").out
    assert "does not fit" in out
    assert "Assumptions" in out
    assert "does not fit" not in cli("plan", "h14_i21k").out
    assert "Did you mean h100?" in cli("plan", "tiny", "--gpu=h1000", expect=2).err


def planned(cli, *words):
    return json.loads(cli("plan", *words, "--json").out)


def test_the_host_sets_a_floor_and_poor_efficiency_comes_with_advice(cli):
    fast = ["l16_i21k", "--gpus-per-node=8", "--network=3200"]
    assert not planned(cli, *fast, "--nodes=8")["warnings"]
    rates = {row["gpus"]: row["images_per_second"] for row in planned(cli, *fast)["scaling"]}
    assert rates[1024] < 1.1 * rates[256] < 4096 / 0.015
    said = cli("plan", *fast, "--nodes=128").err
    assert "Warning: The efficiency on 1,024 GPUs is only" in said
    assert "too small to keep a GPU busy" in said


def test_a_slow_network_is_named_and_bf16_gradients_help(cli):
    slow = ["l16_i21k", "--nodes=8", "--gpus-per-node=8", "--network=100"]
    before, after = planned(cli, *slow), planned(cli, *slow, "train.gradient_dtype=bf16")
    assert "train.gradient_dtype=bf16" in before["warnings"][-1]
    assert before["zero"]["2"]["traffic"] == pytest.approx(6 * before["parameters"], rel=0.02)
    assert after["images_per_second"] > 1.4 * before["images_per_second"]


def test_requests_a_second_follow_the_steps_and_not_the_ranks(cli):
    for nodes in (1, 32):
        facts = planned(cli, "l16_i21k", f"--nodes={nodes}", "--gpus-per-node=8")
        steps = facts["images_per_second"] / 4096
        assert facts["storage_requests_per_second"] == pytest.approx(128 * steps, rel=0.02)


def test_a_gpu_of_ones_own(cli):
    own = planned(cli, "l16_i21k", "--tflops=494.5", "--gpu-memory=16", "--gpus-per-node=1")
    listed = planned(cli, "l16_i21k", "--gpus-per-node=1")
    assert own["gpu_hours"] == pytest.approx(2 * listed["gpu_hours"])
    assert (own["gpu"], own["zero"]["1"]["largest_micro_batch"]) == ("custom", 32)
    assert planned(cli, "l16_i21k", "--gpu=B200")["gpu_hours"] < listed["gpu_hours"] / 2


def test_the_dataset_comes_from_the_recipe_and_never_from_its_name(cli, tmp_path):
    (tmp_path / "imagenet21k_cifar.yaml").write_text("base: l16_i21k")
    assert planned(cli, "imagenet21k_cifar.yaml")["classes"] == 21_841
    (tmp_path / "mine.yaml").write_text("base: s16_plain_i1k")
    assert planned(cli, "mine.yaml")["samples"] == 1_281_167
    assert "names no dataset" in cli("plan", "mine.yaml", "data.planned_for=null").err


def test_plan_and_submit_count_the_same_gpus(cli):
    for flags in ([], ["--nodes=4"], ["--nodes=4", "--gpus-per-node=2"]):
        script = cli("submit", "pretrain", "l16_i21k", *flags, "--dry-run").out
        assert f"--ranks {planned(cli, 'l16_i21k', *flags)['gpus']}\n" in script
