"""What `plan` finds of users' objectives by tracing them."""

import json
from unittest import mock

import pytest

from pretrain import distill
from tests.support.objectives import unlabelled
from tests.support.runs import column, small, stored, train


def planned(cli, dataset, *more):
    done = cli("plan", *small(dataset, "run", "model.pool=mean", *more), "--json")
    facts = json.loads(done.out)
    return facts["gflops_per_image"], facts["zero"]["1"], facts["parameters"], done.err


def test_a_teacher_adds_a_third_of_the_flops_and_its_weights(cli, dataset):
    flops, memory, parameters, _ = planned(cli, dataset)
    traced, more, _, said = planned(
        cli, dataset, "train.objective=examples.mean_teacher:MeanTeacher"
    )
    assert traced / flops == pytest.approx(4 / 3, rel=0.1)
    assert more["weights"] - memory["weights"] == pytest.approx(4 * parameters, rel=0.01)
    assert "cannot be traced" not in said


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("batch.images.sum().item()", "DataDependentOutputException"),
        ("torch.distributed.all_reduce(torch.ones(1))", "it calls torch.distributed itself"),
    ],
)
@pytest.mark.slow
def test_one_that_cannot_be_traced_still_trains(cli, module, dataset, line, cause):
    module(f"""
        class O(api.Supervised):
            def loss(self, model, batch):
                {line}
                return super().loss(model, batch)
    """)
    said = cli("pretrain", *small(dataset, "run", "train.objective=mine:O")).err
    assert cause in said and "State them with its methods" in said
    train(small(dataset, "plain"))
    assert column("run") == column("plain")


def test_stated_costs_are_taken_as_they_are(cli, module, dataset):
    module("class O(api.Supervised):\n  def flops(self, model_flops): return 5 * model_flops")
    stated, plain = (planned(cli, dataset, *more)[0] for more in (["train.objective=mine:O"], []))
    assert stated == pytest.approx(5 * plain)


def test_planning_has_none_of_a_runs_side_effects(cli, module, dataset, tmp_path):
    module("""
        class O(api.Supervised):
            def loss(self, model, batch):
                if batch.step in (1, batch.steps):
                    open("from loss", "w").close()
                return super().loss(model, batch)

            def after_step(self, step):
                open("from after_step", "w").close()
    """)
    planned(cli, dataset, "train.objective=mine:O")
    assert not list(tmp_path.glob("from *"))


@pytest.mark.slow
def test_a_teachers_weights_are_read_once_to_train_and_never_to_plan(cli, dataset, trained):
    words = unlabelled("distill", dataset, "run", "train.steps=1", teacher=trained)
    with mock.patch.object(distill, "load_model", wraps=distill.load_model) as load:
        assert "cannot be traced" not in cli("plan", *words).err
        assert not load.called
        train(words)
    assert load.call_count == 1


def test_tracing_changes_nothing_that_the_instances_share(cli, module, dataset):
    module("""
        SHARED = torch.nn.Linear(3, 3).requires_grad_(False)

        class O(api.Supervised):
            saved, constant, count = ("count",), ("layer",), torch.zeros(())

            def build_model(self, starting_model):
                self.layer = SHARED
                return starting_model()

            def loss(self, model, batch):
                return self.label_loss(self.layer(model(batch.images)), batch)

            def after_step(self, step):
                self.count += 1
    """)
    assert (
        "cannot be traced"
        not in cli("pretrain", *small(dataset, "run", "train.objective=mine:O")).err
    )
    assert stored("run/checkpoints/step-00000010")["objective", "state.count"] == 10
