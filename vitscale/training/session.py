"""Sets a job up on this rank, runs the loop, and takes everything down again."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from vitscale.console import log
from vitscale.data.order import generator
from vitscale.distributed.devices import device_memory, pick_device
from vitscale.distributed.group import Group
from vitscale.distributed.signals import StopRequest, Watchdog
from vitscale.distributed.world import World
from vitscale.errors import Stopped, UserError, VitscaleError, first_few
from vitscale.models.classifier import Classifier
from vitscale.models.kinds import model_type
from vitscale.runs.folder import RunRecord
from vitscale.runs.rollback import roll_back
from vitscale.runs.tracking import STOPPED
from vitscale.storage.locations import PATIENCE_VARIABLE
from vitscale.training.announcement import announce
from vitscale.training.best import settle_best
from vitscale.training.checkpoint.loading import check_parent
from vitscale.training.checkpoint.saving import Checkpoints
from vitscale.training.checks.leaks import check_for_leaks, holdout_copies
from vitscale.training.class_weights import class_weights
from vitscale.training.cost.memory import Footprint
from vitscale.training.engine.replicated import move_state
from vitscale.training.engine.state import TrainingState
from vitscale.training.engine.zero import Engine, choose_precision
from vitscale.training.job import Job, Trainer
from vitscale.training.journal import Journal
from vitscale.training.loader.node_indexes import held_indexes
from vitscale.training.loop import Loop
from vitscale.training.objective import LossFunction, Objective, as_objective, new_objective
from vitscale.training.spikes import RollBack
from vitscale.weights.description import OBJECTIVE, Progress

_START_SECONDS = 600  # Imports, loading and compiling get this long, however short the timeout.
_SEARCH_SECONDS_AN_IMAGE = 1e-3  # Enough for several searches of a slow store.

T = TypeVar("T")


def train_objective(
    job: Job,
    starting_model: Callable[[], Classifier],
    stop: StopRequest | None = None,
    trainer: Trainer | None = None,
) -> None:
    """Train the objective that the recipe names, from a stage's starting model."""
    # Whatever it draws must be the same on every rank and at every start.
    seed = generator(job.recipe.seed, "objective", 0).getrandbits(32)
    torch.manual_seed(seed)
    np.random.seed(seed)
    objective = new_objective(replace(job.setup, class_weights=class_weights(job)))

    def build_model() -> Classifier:
        return _loadable(objective.build_model(starting_model), job)

    (trainer or train)(job, build_model, objective, stop)


def train(
    job: Job,
    build_model: Callable[[], Classifier],
    objective: Objective | LossFunction,
    stop: StopRequest | None = None,
) -> None:
    """Start, resume or finish the job. Every rank calls this."""
    timeout = 60 * job.recipe.train.timeout_minutes
    with ExitStack() as stack:
        stop = stop or stack.enter_context(closing(StopRequest()))
        watchdog = stack.enter_context(closing(Watchdog(timeout)))
        # Collectives wait longer than the watchdog, whose stack traces say more than their errors.
        world = World.from_environment()
        group = Group(world, pick_device(world), timeout_seconds=max(timeout, _START_SECONDS) + 60)
        precision = choose_precision(job.recipe.train.precision, group.device)
        job = fitted_to_devices(job, group)
        watchdog.feed(_START_SECONDS)
        _check_agreement(job, group)
        is_new = not group.on_leader(job.run.holds_a_run)
        _search(check_for_leaks, job, group, watchdog)
        if is_new:
            job = replace(job, unscored=_search(holdout_copies, job, group, watchdog))
        if is_new and job.parent:
            check_parent(job, group)

        journal = stack.enter_context(closing(Journal(job)))
        stack.callback(watchdog.close)  # Closing the journal has a time limit of its own.
        watchdog.feed(_START_SECONDS)
        if group.on_leader(journal.open):
            log.info("%s has already finished. Its weights are in final/.", job.run.root)
            group.on_leader(lambda: journal.start(job.steps))  # MLflow may have missed something.
            journal.status = "FINISHED"
            return

        group.on_each_rank(lambda: job.run.check_shared() if world.local_rank == 0 else None)
        if PATIENCE_VARIABLE not in os.environ:
            # The stores have answered once, so even a refusal may pass, and is no typing error.
            os.environ[PATIENCE_VARIABLE] = str(job.recipe.train.outage_seconds)
            stack.callback(os.environ.pop, PATIENCE_VARIABLE)
        job = replace(
            job, data_position=group.on_leader(lambda: RunRecord.read(job.run.root).data_position)
        )
        job = stack.enter_context(with_node_data(job, group))
        watchdog.feed(_START_SECONDS)
        engine, state = stack.enter_context(started_engine(job, build_model, group, objective))
        checkpoints = Checkpoints(job, state, group, journal.before_write)
        stack.enter_context(closing(checkpoints))
        watchdog.feed(_START_SECONDS)
        progress = checkpoints.restore()
        group.on_leader(lambda: journal.settle_length(progress.step))
        checkpoints.reserve_memory()
        progress = group.on_leader(partial(settle_best, progress, job))

        first_step = progress.step
        announce(job, progress.step, precision, group.device.type)
        group.on_leader(lambda: journal.start(progress.step))
        loop = Loop(job, engine, state, objective, group, checkpoints, journal, stop, watchdog)
        try:
            if checkpoints.saved_step is None and (job.parent or job.recipe.spikes.may_roll_back):
                checkpoints.save(progress)  # The parent may delete its own, and a spike come early.
            while spike := _until_rollback(loop, progress):
                watchdog.feed(_START_SECONDS)
                loop, progress = _rolled_back(loop, spike)
        except torch.OutOfMemoryError:
            starts = [first_step, *(phase.steps.start for phase in job.phases)]
            if not any(0 <= progress.step - start <= 1 for start in starts):
                raise  # It has fitted before, so another try may work.
            raise UserError(
                f"A micro-batch of {job.layout.micro_batch_size} does not fit in the GPU's memory. Lower "
                "train.micro_batch_size, or set train.activation_checkpointing=true. "
                "The run resumes with either."
            ) from None
        except VitscaleError as error:
            journal.status = STOPPED if isinstance(error, Stopped) else "FAILED"
            if error.on_all_ranks:
                # Launchers end every rank once one has left, so none leaves before the leader.
                group.on_leader(journal.close)
            raise
        journal.status = "FINISHED"
        log.info("Finished. The weights are in %s", job.run.final)
        if job.recipe.train.average:
            log.info("Their average is in %s", job.run.averaged)
        journal.announce_best(progress)


def _check_agreement(job: Job, group: Group) -> None:
    """Each rank has opened the data and the parent for itself, and either may just have grown."""
    mine = job.dataset.manifest.appends, job.sampling.identity, job.parent and job.parent.step
    if any(other != mine for other in group.on_each_rank(lambda: mine)):
        error = VitscaleError(
            "The ranks found different datasets, or different checkpoints to fork. If one was just "
            "being written, run the command again. Otherwise make the nodes' copies the same."
        )
        error.on_all_ranks = True
        raise error


def _search(search: Callable[[Job], T], job: Job, group: Group, watchdog: Watchdog) -> T:
    """Collective. The leader searches for copies, under a time limit that grows with the data."""
    images = max(job.samples, job.dataset.split(job.recipe.data.train_split).samples)
    seconds = max(_START_SECONDS, images * _SEARCH_SECONDS_AN_IMAGE)
    watchdog.feed(seconds)
    patient = Group(group.world, group.device, max(group.timeout_seconds, seconds + 60))
    found = patient.on_leader(lambda: search(job))
    watchdog.feed(_START_SECONDS)
    return found


def _until_rollback(loop: Loop, progress: Progress) -> int | None:
    """Train to the end, or to a spike that is to be rolled back, whose step is returned."""
    try:
        loop.run(progress)
    except RollBack as found:
        return found.spike
    return None


def _rolled_back(loop: Loop, spike: int) -> tuple[Loop, Progress]:
    job, group, journal = loop.job, loop.group, loop.journal
    group.on_each_rank(loop.checkpoints.wait)
    group.on_leader(journal.before_write)
    data_position = group.on_leader(lambda: roll_back(job.run, spike, job.recipe.spikes.window))
    progress = group.on_leader(partial(settle_best, loop.checkpoints.restore(), job))
    group.on_leader(lambda: journal.rewind(progress.step))
    return replace(loop, job=replace(job, data_position=data_position)), progress


@contextmanager
def with_node_data(job: Job, group: Group) -> Iterator[Job]:
    """The job, once each node has its indexes and room for its cache."""
    if cache := job.sampling.cache:
        group.on_each_rank(lambda: cache.make_room() if group.world.local_rank == 0 else None)
    with held_indexes(job, group) as indexes:
        yield replace(job, indexes=indexes)


@contextmanager
def started_engine(
    job: Job,
    build_model: Callable[[], Classifier],
    group: Group,
    objective: Objective | LossFunction,
) -> Iterator[tuple[Engine, TrainingState]]:
    torch.manual_seed(job.recipe.seed)
    model = build_model()
    objective = as_objective(objective, job.setup)
    move_state(objective, group.device)
    initial = model.state_dict()  # These stay fp32 when the engine converts the model.
    with closing(Engine(model, job, group.device)) as engine:
        group.share_timeout(engine.process_group)
        state = TrainingState(engine, group.world, initial, objective)
        del initial
        yield engine, state


def fitted_to_devices(job: Job, group: Group) -> Job:
    if job.recipe.train.micro_batch_size != "auto":
        return job
    return replace(job, max_micro_batch=largest_micro_batch(job, group))


def largest_micro_batch(job: Job, group: Group) -> int:
    """By the devices' whole memory and not what is free, so that a restart chooses alike."""
    memory = device_memory(group.device)
    if group.device.type != "cuda":
        memory //= 4 * group.world.local_size
    precision = choose_precision(job.recipe.train.precision, group.device)
    footprint = Footprint(job.recipe, job.model.architecture, precision, job.run_version)
    least = group.gather([memory]).min().item()
    largest = footprint.largest_micro_batch(least, job.recipe.train.zero_stage, job.ranks)
    return max(1, int(group.gather([largest]).min()))  # A trace may fail on one rank alone.


def _loadable(model: Classifier, job: Job) -> Classifier:
    """Refuses now a model whose weights could not be loaded after the run."""
    if not job.recipe.plugin("objective"):
        return model
    if not isinstance(model, Classifier):
        raise UserError(f"build_model must return the model, and not {type(model).__name__}.")
    shape = job.model.architecture
    plain, built = (
        {n: each.shape for n, each in m.named_parameters() if not n.startswith(OBJECTIVE)}
        for m in (model_type(shape).shell(shape), model)
    )
    if odd := sorted({name for name, _ in plain.items() ^ built.items()}):
        raise UserError(
            f"The objective's model differs from {shape.name} in {first_few(odd)}, so its weights "
            "could not be loaded. Put extra parameters under model.objective."
        )
    return model
