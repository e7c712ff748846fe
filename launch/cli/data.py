"""shard, index, verify and info."""

import json
from typing import Annotated

from typer import Argument, Option

from launch.cli import flags
from launch.cli.flags import DatasetArgument, JsonOption
from vitscale.console import counted, log
from vitscale.distributed.world import World
from vitscale.errors import UserError, VitscaleError

SplitOption = Annotated[
    str | None, Option(metavar="NAME", help="The split to write.", show_default="train")
]
WorkersOption = Annotated[int | None, Option(min=1, show_default="one for each core")]
ClassesOption = Annotated[
    str | None,
    Option(metavar="FILE", help="Class names, one a line, in the order of their numbers."),
]


def shard(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE", help="Class folders, a tar or zip, WebDataset or parquet files."
        ),
    ],
    dataset: DatasetArgument,
    split: SplitOption = None,
    short_side: Annotated[
        int | None, Option(metavar="PX", min=8, help="Shrink larger images to this short side.")
    ] = None,
    workers: WorkersOption = None,
    labels: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A table or JSON of files and labels, or a list of files; it may be a pattern.",
        ),
    ] = None,
    classes: ClassesOption = None,
    unlabelled: Annotated[
        bool, Option("--unlabelled", help="The folders are not classes.")
    ] = False,
    min_per_class: Annotated[int, Option(metavar="N", min=0, help="Drop smaller classes.")] = 0,
    val_per_class: Annotated[int, Option(metavar="N", min=0, help="Hold these out as val.")] = 0,
    exclude: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Leave out copies of these test images.")
    ] = None,
    shard_size: Annotated[float, Option(metavar="MB", min=0.001, max=2000)] = 256,
    seed: Annotated[int, Option(min=0, help="Of the shuffle.")] = 0,
    scratch: Annotated[
        str | None, Option(metavar="DIR", help="For work in progress.", show_default="in DATASET")
    ] = None,
    check_space: bool = True,
    slurm: Annotated[
        bool, Option("--slurm", help="Queue jobs, and print the last one's id.")
    ] = False,
    tasks: Annotated[int, Option(min=1, help="The size of the SLURM job arrays.")] = 16,
    partition: flags.PartitionOption = None,
    account: flags.AccountOption = None,
    time: flags.TimeOption = None,
    after: flags.AfterOption = None,
    sbatch: flags.SbatchOption = None,
    setup: flags.SetupOption = None,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Show how the source is read; with --slurm, print the scripts."),
    ] = False,
    layout: Annotated[
        str | None,
        Option(
            metavar="PATTERN",
            help="What the folders are, such as 'SPLIT/*/CLASS'.",
            show_default="worked out",
        ),
    ] = None,
    label_column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Its heading or number; repeat it for a column per class."),
    ] = None,
    label_separator: Annotated[
        str | None, Option(metavar="TEXT", help="Between the labels in one cell, or none.")
    ] = None,
    intensity: Annotated[
        str | None,
        Option(metavar="auto|LOW,HIGH", help="Black and white in images deeper than 8 bits."),
    ] = None,
) -> None:
    """Turn images into checked, shuffled WebDataset shards; the same command resumes."""
    from data_prep import pipeline
    from data_prep.dry_run import describe_reading
    from data_prep.shard_job import ShardJob
    from launch.slurm import shard_jobs
    from launch.slurm.sbatch import Site

    job = ShardJob(
        source=source,
        dataset=dataset,
        split=split,
        short_side=short_side,
        labels=labels,
        classes=classes,
        unlabelled=unlabelled,
        min_per_class=min_per_class,
        val_per_class=val_per_class,
        exclude=tuple(exclude or ()),
        scratch=scratch,
        check_space=check_space,
        seed=seed,
        shard_bytes=round(shard_size * 1e6),
        layout=layout,
        label_columns=tuple(label_column or ()),
        label_separator=label_separator,
        intensity=intensity,
    )
    site = Site(partition, account, time, after or (), sbatch or (), setup or ())
    if slurm and dry_run:
        print("\n".join(shard_jobs.scripts(job, site, tasks, workers or 4)), end="")
    elif slurm:
        print(shard_jobs.submit_chain(job, site, tasks, workers or 4))
    elif site != Site():
        raise UserError("The options for sbatch need --slurm.")
    elif dry_run:
        print(describe_reading(job))
    else:
        pipeline.shard(job, workers or World().cores)
        info(dataset)


def shard_stage(
    stage: str, settings: str, workers: int = 1, shares: int = 1, share: int = 0
) -> None:
    """One job of `shard --slurm`."""
    from data_prep import pipeline
    from data_prep.shard_job import ShardJob

    job = ShardJob.model_validate_json(settings)
    pipeline.run_stage(job, stage, workers, share, shares)
    if stage == pipeline.STAGES[-1]:
        info(job.dataset)


def index(
    shards: Annotated[
        str, Argument(metavar="SHARDS", help="A folder of tars, or such as 'train-{000..099}.tar'.")
    ],
    dataset: DatasetArgument,
    split: SplitOption = None,
    classes: ClassesOption = None,
    workers: WorkersOption = None,
) -> None:
    """Make a dataset of existing WebDataset shards, without copying them."""
    from data_prep.adopt import adopt
    from data_prep.shard_job import ShardJob

    job = ShardJob(source=shards, dataset=dataset, split=split, classes=classes)
    adopt(job, workers or World().cores)
    info(dataset)


def verify(dataset: DatasetArgument) -> None:
    """Check every shard and index against its checksum."""
    from data_prep.verify import verify
    from vitscale.data.manifest import Dataset

    opened = Dataset.open(dataset)
    if problems := verify(opened):
        for problem in problems:
            log.warning("%s", problem)
        raise VitscaleError(
            f"{opened.root} has {counted(len(problems), 'damaged file')}. "
            "Restore them from a copy, or shard the source again."
        )
    splits = opened.manifest.splits.values()
    shards, samples = sum(len(s.shards) for s in splits), sum(s.samples for s in splits)
    print(f"{opened.root} is whole: {counted(samples, 'sample')} in {counted(shards, 'shard')}.")


def info(
    target: Annotated[str, Argument(metavar="DATASET|WEIGHTS")], as_json: JsonOption = False
) -> None:
    """Describe a dataset, a run or weights."""
    from launch.cli.describe import describe

    facts, text = describe(target)
    print(json.dumps(facts, indent=1) if as_json else text)
