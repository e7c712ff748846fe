"""Takes a run's folder back to before a loss spike."""

from vitscale.console import counted, log
from vitscale.errors import UnhealthyRunError
from vitscale.runs.folder import (
    RunFolder,
    RunRecord,
    checkpoint_folder,
    checkpoint_steps,
    delete_weights,
    whole_checkpoints,
)
from vitscale.runs.lineage import DataPosition
from vitscale.runs.retention import is_kept_for_good


def roll_back(run: RunFolder, spike: int, window: int) -> DataPosition:
    """Skip the batches of the `window` steps up to `spike`. Only for the holder of the lock.

    Which batches those are does not depend on when checkpoints were saved, except that no milestone
    before the spike is undone. The later checkpoints go first and the record is written last, so
    after a kill in between, the run meets the same spike again.
    """
    data_position = RunRecord.read(run.root).data_position
    if not (whole := [step for step in whole_checkpoints(run.root) if step < spike]):
        raise UnhealthyRunError(
            f"{run.root} has lost its checkpoints from before step {spike}, so it cannot go back. "
            "Restore one, or go on with spikes.action=warn."
        )
    kept = (step for step in whole if is_kept_for_good(checkpoint_folder(run.root, step)))
    passed = (at for at, _ in data_position.passed if at < spike)
    last_good = max(spike - window, next(kept, whole[-1]), *passed)
    for step in checkpoint_steps(run.root):
        if step > last_good:
            delete_weights(checkpoint_folder(run.root, step))
    data_position = data_position.rolled_back(spike, last_good)
    run.amend(data_position=data_position)
    log.warning(
        "Rolling back to step %d. The run will pass over %s after step %d.",
        next(whole_checkpoints(run.root)),
        counted(spike - last_good, "batch", "batches"),
        last_good,
    )
    return data_position
