"""What a job chooses for its devices and ranks, and what it warns of."""

import json
import os
from unittest import mock

import pytest
import torch

from tests.support.runs import column, small, train
from vitscale.config.recipes import load_recipe
from vitscale.distributed import devices, group
from vitscale.distributed.devices import pick_device
from vitscale.distributed.hardware import GPUS, identify
from vitscale.distributed.world import World
from vitscale.errors import UserError
from vitscale.tools.plan.workload import workload
from vitscale.training.job import Job


def flagship(ranks, *overrides):
    work = workload(load_recipe("l16_i21k", overrides), None, None)
    return work.layout(GPUS["h100"], ranks), work.model


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (8, 1), (16, 1), (32, 2), (256, 2)])
def test_gradients_are_sharded_when_a_rank_has_one_micro_batch(ranks, stage):
    layout, _ = flagship(ranks)
    assert (layout.zero_stage, layout.is_lean, layout.compiles(on_gpu=True)) == (stage, True, True)
    assert layout.describe_communication().startswith(f"ZeRO-{stage}, chosen for")
    assert not layout.compiles(on_gpu=False)
    assert flagship(ranks, "train.zero_stage=3")[0].zero_stage == 3


def test_a_deepspeed_setting_that_we_would_ignore_leaves_the_step_to_deepspeed():
    layout, _ = flagship(64, "deepspeed.zero_optimization.offload_optimizer.device=cpu")
    assert not layout.is_lean
    assert "offload_optimizer.device" in layout.describe_communication()
    assert flagship(64, "deepspeed.zero_optimization.reduce_bucket_size=1e8")[0].is_lean


@pytest.mark.parametrize(
    ("ranks", "overrides", "words"),
    [
        (64, [], None),
        (8, ["train.zero_stage=3"], None),
        (64, ["train.zero_stage=3"], "ZeRO-3 is slow on 64 ranks"),
        (512, [], "Use fewer GPUs, or a larger train.batch_size"),
        (8, ["train.micro_batch_size=4"], "Use a larger train.micro_batch_size"),
    ],
)
def test_doubts(ranks, overrides, words):
    layout, model = flagship(ranks, *overrides)
    warnings = layout.warnings(model.depth, image_seconds=0.7e-3)
    assert [words in warning for warning in warnings] == [True] * bool(words)


@pytest.fixture
def no_compiler():
    """monkeypatch would undo these settings by deleting them, which breaks later compiling."""
    from torch._inductor import config

    before = config.cpp.cxx, config.force_disable_caches
    torch.compiler.reset()
    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        yield
    torch.compiler.reset()
    assert (config.cpp.cxx, config.force_disable_caches) == before


@pytest.mark.slow
def test_with_no_compiler_the_default_runs_eagerly_and_says_so(cli, dataset, no_compiler):
    noisy = "model.dropout=0.1"
    train(small(dataset, "eager", noisy))
    with mock.patch.object(Job, "compiles", return_value=True):  # As on a GPU.
        said = cli("pretrain", *small(dataset, "auto", noisy)).err
    assert said.count("Warning: torch.compile does not work here") == 1
    assert column("auto") == column("eager")
    with mock.patch.object(Job, "compiles", return_value=True):
        report = cli("bench", *small(dataset, "bench"), "--seconds=0.1", "--json").out
    assert json.loads(report)["compile"] is False
    insisting = small(dataset, "true", "train.compile=true")
    assert "train.compile=false" in cli("pretrain", *insisting, expect=2).err


def test_a_python_that_torch_cannot_compile_runs_eagerly(cli, dataset):
    refusal = mock.patch("torch.compile", side_effect=RuntimeError("not supported on Python 3.15"))
    with refusal, mock.patch.object(Job, "compiles", return_value=True):
        assert "eagerly: not supported on" in cli("pretrain", *small(dataset, "run")).err


@pytest.mark.parametrize(
    ("own", "launchers", "cores"), [(112, 112, 14), (14, 112, 14), (56, 112, 14), (16, 16, 2)]
)
def test_cores_are_divided_once_whether_or_not_ranks_are_bound(monkeypatch, own, launchers, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own))
    assert World(0, 8, 0, 8).cores == cores


def eight_gpus(name, *capability):
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 8,
        set_device=mock.DEFAULT,
        get_device_name=lambda _: name,
        get_device_capability=lambda _: capability,
        get_arch_list=lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"],
    )


def test_a_gpu_that_pytorch_has_no_kernels_for_is_refused():
    message = r"capability 7.5 or later, and the V100 has 7.0"
    with eight_gpus("V100", 7, 0), pytest.raises(UserError, match=message):
        pick_device(World())


@pytest.mark.parametrize(
    ("name", "value"),
    [("SLURM_GPUS_ON_NODE", "8"), ("SLURM_JOB_GPUS", "0"), ("CUDA_VISIBLE_DEVICES", "0,1")],
)
def test_a_job_that_was_given_gpus_takes_the_cpu_only_if_told_to(monkeypatch, name, value):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv(name, value)
    assert pick_device(World()).type == "cpu"
    monkeypatch.delenv("DS_ACCELERATOR")
    with pytest.raises(UserError, match=f"was given GPUs .{name}"):
        pick_device(World())
    monkeypatch.setenv(name, "")
    assert pick_device(World()).type == "cpu"


def test_a_gpus_rank_keeps_to_its_cores_and_connects_nccl_at_once(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(24))
    with eight_gpus("T4", 7, 5), mock.patch.object(torch, "set_num_threads") as threads:
        device = pick_device(world := World(5, 8, 5, 8))
    threads.assert_called_once_with(3)
    with mock.patch.object(group, "dist") as dist:
        dist.is_initialized.return_value = False
        dist.init_process_group.side_effect = RuntimeError("NCCL error")
        with pytest.raises(group.VitscaleError, match="NCCL_SOCKET_IFNAME"):
            group.Group(world, device, 60)
    assert dist.init_process_group.call_args.kwargs["device_id"] == torch.device("cuda", 5)


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_gpu_is_known_by_whole_words(reported, name):
    assert identify(reported) == GPUS.get(name)


@pytest.mark.parametrize("peak", [1e9, 6e10, 5e11, 2e13])
def test_a_cpus_peak_is_found_quickly_whatever_its_speed(monkeypatch, peak):
    seconds = []

    def rate(device, dtype, size, tries):  # Each product also pays 50 microseconds to start.
        seconds.append(tries * (one := 50e-6 + 2 * size**3 / peak))
        return 2 * size**3 / one

    monkeypatch.setattr(devices, "_best_rate", rate)
    assert devices.peak_flops(torch.device("cpu"), torch.bfloat16) == pytest.approx(peak, rel=0.02)
    assert sum(seconds) < 0.3
