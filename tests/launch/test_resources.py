"""The cores and memory that a job asks for, on sites described by a stand-in scontrol."""

import os

import pytest

from launch.slurm.options import environment_for
from tests.support.slurm import StandInSlurm, directives

TRACKED = "SelectTypeParameters    = CR_CORE_MEMORY"
PARTITIONS = [
    "PartitionName=cpu Default=NO MaxCPUsPerNode=UNLIMITED",
    "PartitionName=gpu Default=YES SelectTypeParameters=NONE MaxMemPerNode=UNLIMITED",
    "PartitionName=mixed Default=NO",
    "PartitionName=few-cores Default=NO MaxCPUsPerNode=60 MaxMemPerCPU=4000",
    "PartitionName=lean Default=NO MaxMemPerNode=100000",
]
NODES = [
    "NodeName=c CPUTot=4 Gres=(null) RealMemory=100 Partitions=cpu,gpu",
    "NodeName=h CPUEfctv=220 CPUTot=224 ThreadsPerCore=2 AvailableFeatures=ib,new"
    " Gres=gpu:h100:8(S:0,1),nvme:1 RealMemory=2000000 MemSpecLimit=16000"
    " Partitions=gpu,mixed,few-cores,lean Reason=was CPUEfctv=8",
    "NodeName=v CPUTot=40 CoreSpecCount=4 ThreadsPerCore=1 AvailableFeatures=ib"
    " Gres=gpu:v100:2(S:0),gpu:t4:2(S:1) RealMemory=200000 Partitions=mixed",
]


@pytest.fixture(autouse=True)
def slurm(tmp_path, monkeypatch):
    slurm = StandInSlurm(tmp_path, monkeypatch)
    slurm.describe([TRACKED], PARTITIONS, NODES)
    return slurm


@pytest.fixture
def request_of(cli):
    """The options for cores and memory in a script, as text, and the warnings about them."""

    def run(words):
        done = cli("submit", "pretrain", "tiny", "--after=1", "--dry-run", *words.split())
        sizes = directives(done.out).items()
        return " ".join(f"{k}={v}" for k, v in sorted(sizes) if k[:3] in ("cpu", "mem")), done.err

    return run


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "cpus-per-task=26 mem=248000M"),
        ("--gpus-per-node=8", "cpus-per-task=26 mem=1984000M"),
        ("--gpus-per-node=2 --sbatch=--exclusive", "cpus-per-task=110 mem=1984000M"),
        ("--partition=mixed", "cpus-per-task=9 mem=50000M"),
        ("--partition=gpu,mixed", "cpus-per-task=9 mem=50000M"),
        ("--partition=mixed --gpus-per-node=8", "cpus-per-task=26 mem=1984000M"),
        ("--partition=mixed --sbatch=--gres=gpu:h100:1", "cpus-per-task=26 mem=248000M"),
        ("--partition=mixed --sbatch=--gpus=h100:1", "cpus-per-task=26 mem=248000M"),
        ("--partition=mixed --sbatch=--constraint=ib&new", "cpus-per-task=26 mem=248000M"),
        ("--partition=mixed --sbatch=--constraint=ib|new", "cpus-per-task=9 mem=50000M"),
        ("--partition=few-cores --gpus-per-node=8", "cpus-per-task=6 mem=192000M"),
        ("--partition=few-cores --cpus-per-gpu=2", "cpus-per-task=2 mem=8000M"),
        ("--partition=lean --gpus-per-node=4", "cpus-per-task=26 mem=100000M"),
        ("--mem=64G", "cpus-per-task=26 mem=64G"),
        ("--sbatch=--mem-per-cpu=2G", "cpus-per-task=26 mem-per-cpu=2G"),
        ("--sbatch=--cpus-per-gpu=4 --sbatch=--mem-per-gpu=9G", "cpus-per-task=4 mem-per-gpu=9G"),
        ("--sbatch=--mem= --sbatch=--cpus-per-task=", ""),
    ],
)
def test_each_gpu_gets_its_share_of_a_node(request_of, words, expected):
    assert request_of(words) == (expected, "")


def test_the_sites_memory_settings(request_of, slurm):
    slurm.describe(["SelectTypeParameters = CR_CORE"], PARTITIONS, NODES)
    assert request_of("") == ("cpus-per-task=26", "")
    slurm.describe([TRACKED, "MaxMemPerCPU = 1000"], PARTITIONS, NODES)
    assert request_of("") == ("cpus-per-task=26 mem=26000M", "")


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("mem=248000M", "cpus-per-task=26 mem=124000M"),
        ("--mem", "cpus-per-task=26"),
        ("cpus-per-task=26", "cpus-per-task=13 mem=124000M"),
        ("--mem|--cpus", ""),
    ],
)
def test_a_request_shrinks_until_slurm_accepts_it(request_of, slurm, refused, expected):
    slurm.refuse(refused, "Job violates accounting/QOS policy")
    request, said = request_of("")
    assert request == expected
    assert "Warning: SLURM refuses --cpus-per-task=26 --mem=248000M" in said
    assert "QOS policy" in said


def test_a_refusal_for_another_reason_leaves_the_request_whole(request_of, slurm):
    slurm.refuse("--nodes", "Requested node configuration is not available")
    assert request_of("") == ("cpus-per-task=26 mem=248000M", "")


def test_with_no_slurm_the_request_is_a_stated_guess(request_of, monkeypatch):
    monkeypatch.setenv("PATH", "")
    request, said = request_of("--gpus-per-node=4")
    assert request == "cpus-per-task=8 mem=131072M"
    assert "is a guess" in said


def test_variables_beat_defaults_and_lose_to_the_command(cli, request_of):
    os.environ.update(
        SBATCH_PARTITION="mixed",
        SBATCH_MEM_PER_CPU="1G",
        SBATCH_GRES="gpu:h100:1,nvme:1",
        SBATCH_TIMELIMIT="8",
        SBATCH_SIGNAL="TERM@1",
        SBATCH_QOS="high",
    )
    assert request_of("")[0] == "cpus-per-task=26 mem-per-cpu=1G"
    words = ["--gpus-per-node=4", "--partition=gpu", "--mem=5G", "--dry-run"]
    script = cli("submit", "pretrain", "tiny", *words).out
    stated = directives(script)
    assert [stated[key] for key in ("partition", "gres", "signal", "mem")] == [
        *("gpu", "gpu:h100:4,nvme:1", "USR1@120", "5G")
    ]
    assert [name for name in environment_for(script) if "SBATCH" in name] == ["SBATCH_QOS"]


def test_a_job_has_one_kind_of_memory_option(cli, images, monkeypatch):
    def memory(*words):
        scripts = cli(*words, "--slurm", "--dry-run").out.splitlines()
        return {line.removeprefix("#SBATCH ") for line in scripts if "#SBATCH --mem" in line}

    shard, sweep = ["shard", images, "out"], ["sweep", "tiny", "seed=1,2"]
    assert memory(*shard, "--sbatch=--mem=9G") == {"--mem=9G"}
    assert memory(*sweep, "--sbatch=--mem-per-cpu=1G") == {"--mem-per-cpu=1G"}
    assert memory(*sweep, "--sbatch=--mem-per-gpu=9G") == {"--mem-per-gpu=9G", "--mem=2G"}
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "7G")
    assert memory(*shard) == {"--mem=7G"}
    both = ["--mem=1G", "--sbatch=--mem-per-gpu=1G"]
    assert (
        "only one of --mem and"
        in cli("submit", "pretrain", "tiny", *both, "--dry-run", expect=2).err
    )
