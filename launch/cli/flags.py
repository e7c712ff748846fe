"""Arguments that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

from vitscale.console import counted, log

DatasetArgument = Annotated[str, Argument(metavar="DATASET", help="A folder or URL of shards.")]
WeightsArgument = Annotated[
    str,
    Argument(
        metavar="WEIGHTS", help="A run, a checkpoint, a model's folder, a .npz, or hf://owner/name."
    ),
]
RecipeArgument = Annotated[
    list[str] | None,
    Argument(
        metavar="[RECIPE] [KEY=VALUE]...",
        help="A built-in recipe's name or a YAML file, then settings that override it.",
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON document.")]
DevicesOption = Annotated[
    int | None, Option(min=1, help="Ranks to start here.", show_default="one for each GPU")
]
RanksOption = Annotated[
    int | None, Option(min=1, help="Refuse to start unless the job has this many ranks.")
]
ResolutionOption = Annotated[
    str | None, Option(metavar="PX", help="Such as 384 or 384x512; positions are interpolated.")
]

SplitOption = Annotated[
    str | None, Option(metavar="NAME", show_default="val, or else validation or test")
]
OutputNames = Annotated[
    str | None, Option(metavar="FILE", help="The names of the model's outputs, one a line.")
]
TrackingOption = Annotated[
    str | None, Option(metavar="URI", help="MLflow's.", show_default="where the run was tracked")
]

CountOption = Annotated[int, Option(min=1)]
GpusOption = Annotated[int | None, Option(min=1, help="GPUs on each node.", show_default="1")]
CpusOption = Annotated[
    int | None, Option(min=1, help="Cores for each GPU.", show_default="its share of a node")
]
MemoryOption = Annotated[
    str | None,
    Option(metavar="SIZE", help="Memory per node, such as 500G.", show_default="the GPUs' share"),
]
ContainerOption = Annotated[
    str | None,
    Option(metavar="IMAGE", help="Run in this image: a .sif or .sqsh file, or a registry's."),
]
RuntimeOption = Annotated[
    Literal["pyxis", "apptainer", "singularity"] | None,
    Option(case_sensitive=False, help="What runs the image.", show_default="what suits the image"),
]
MountOption = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="Show this in the container, beside the recipe's paths."),
]
WarningOption = Annotated[
    int | None,
    Option(metavar="SECONDS", min=1, help="Save this long before the limit.", show_default="300"),
]
CrashesOption = Annotated[int, Option(min=0, help="Crashes in a row to requeue after.")]
PartitionOption = Annotated[str | None, Option(metavar="NAME", help="SLURM partition.")]
AccountOption = Annotated[str | None, Option(metavar="NAME", help="SLURM account.")]
TimeOption = Annotated[str | None, Option(metavar="LIMIT", help="Such as 12:00:00.")]
AfterOption = Annotated[
    list[str] | None,
    Option("--after", "--dependency", metavar="JOB", help="Start once this job has succeeded."),
]
SbatchOption = Annotated[
    list[str] | None, Option(metavar="OPTION", help="For sbatch, such as --sbatch=--qos=high.")
]
SetupOption = Annotated[
    list[str] | None,
    Option(metavar="LINE", help="A shell line to run first, such as a module load."),
]
DryRunOption = Annotated[bool, Option("--dry-run", help="Print the script and submit nothing.")]


def gpus_on_each_node(nodes: int, gpus_per_node: int | None, default: int) -> int:
    """Commands differ in their default, so several nodes are never read by it in silence."""
    if gpus_per_node is None and nodes > 1:
        log.warning(
            "--nodes %d is read as %d GPUs, with %s on each node. Add --gpus-per-node to say "
            "how many a node has.",
            *(nodes, nodes * default, counted(default, "GPU")),
        )
    return gpus_per_node or default
