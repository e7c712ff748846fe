import itertools
import shutil

import pytest
import torch

from tests.support.faults import FAULTS, train_with_fault
from tests.support.runs import assert_identical, column, on_ranks, rewind, small
from vitscale.errors import UnhealthyRunError
from vitscale.training.engine.precision import choose_precision
from vitscale.training.engine.zero import ZeroEngine


@pytest.mark.slow
def test_one_ranks_non_finite_value_skips_the_step_on_all(dataset, tmp_path):
    layouts = itertools.product((1, 2, 3), ("fp32", "bf16"))
    cases = {}
    for (stage, precision), fault in zip(layouts, 2 * [*FAULTS], strict=True):
        run = tmp_path / f"{stage}-{precision}-{fault}"
        settings = [f"train.zero_stage={stage}", f"train.precision={precision}", "train.steps=6"]
        settings += ["train.checkpoint_every=1", "train.micro_batch_size=6"]
        cases[run] = small(dataset, run, *settings), fault, [3, 6]
    on_ranks(2, list(cases.values()), tmp_path, "tests.support.faults")
    for run in cases:
        assert column(run, "skipped_steps") == [0, 0, 1, 1, 1, 2]
        assert column(run)[4] < column(run)[0]
        assert_identical(run / "checkpoints/step-00000005", run / "checkpoints/step-00000006")


def test_resuming_after_a_skipped_step_is_exact(dataset, tmp_path):
    train_with_fault(small(dataset, "whole", "train.checkpoint_every=5"), "nan", [2])
    train_with_fault(small(dataset, rewind(tmp_path / "whole", tmp_path / "copy", 5)), "nan", [2])
    assert_identical("whole/final", "copy/final")


def test_a_run_of_bad_steps_ends_the_job_and_keeps_the_good_checkpoint(dataset, tmp_path):
    limits = ["train.max_skipped_steps=3", "train.checkpoint_every=2", "train.keep_checkpoints=1"]
    limits.append("spikes.action=warn")
    with pytest.raises(UnhealthyRunError, match="3 steps up to 7"):
        train_with_fault(small(dataset, "run", *limits), "nan", range(5, 11))
    # No step worked after the save at 4, so the one before it has not been deleted.
    saved = sorted(folder.name for folder in (tmp_path / "run/checkpoints").iterdir())
    assert saved == ["step-00000002", "step-00000004"]


def test_weights_that_are_not_finite_are_never_saved(cli, dataset, tmp_path):
    wild = ["train.optimizer=sgd", "train.lr=1e300", "train.checkpoint_every=1"]
    assert "not finite" in cli("pretrain", *small(dataset, "run", *wild), expect=3).err
    assert [file.parent.name for file in tmp_path.glob("run/**/model.json")] == ["step-00000000"]


def test_damaged_samples_are_counted_and_named_up_to_a_share(cli, dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    for shard in ("train/train-000001.tar", "val/val-000000.tar"):
        data = bytearray((copy / shard).read_bytes())
        data[600] ^= 1
        (copy / shard).write_bytes(data)
    one_epoch = ["train.batch_size=25", "train.steps=4"]
    said = cli("pretrain", *small(copy, "run", *one_epoch)).err
    assert f"sample 0 of {copy}/train/train-000001.tar" in said
    assert column("run", "damaged_samples")[-1] == 1
    assert "val-000000.tar is damaged" in cli("evaluate", "run", copy, expect=2).err
    strict = small(copy, "strict", *one_epoch, "data.max_damaged=0.005")
    assert "vitscale verify" in cli("pretrain", *strict, expect=3).err


@pytest.mark.parametrize(("generation", "precision"), [(9, "bf16"), (7, "fp16"), (6, "fp32")])
def test_auto_precision_by_gpu_generation(monkeypatch, generation, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    assert choose_precision("auto", torch.device("cuda")) == precision


def test_running_out_of_memory_at_the_start_names_the_remedy(cli, dataset, monkeypatch):
    def too_much(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ZeroEngine, "__call__", too_much)
    assert "train.micro_batch_size" in cli("pretrain", *small(dataset, "run"), expect=2).err


def test_deepspeeds_collectives_outwait_the_watchdog(dataset, monkeypatch):
    close, seconds = ZeroEngine.close, []

    def look(self):
        seconds.append(
            self.process_group._get_backend(self.device).options._timeout.total_seconds()
        )
        close(self)

    monkeypatch.setattr(ZeroEngine, "close", look)
    train_with_fault(small(dataset, "run", "train.timeout_minutes=99"), "nan", [])
    assert seconds == [100 * 60]
