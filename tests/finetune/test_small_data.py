"""A fine-tuning recipe sizes itself by the dataset, apart from what the user states."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.runs import assert_identical, metrics, plan, rewind, small, train
from vitscale.config.recipes import load_recipe, recipe_names
from vitscale.config.small_data import sized_settings, with_settings
from vitscale.errors import UserError
from vitscale.tools.plan.workload import workload
from vitscale.tools.sweep.trials import Sweep

SIZED = ["finetune_adamw", "finetune_clip", "finetune_dinov2", "finetune_mae", "finetune_siglip"]
RECIPES = {name: load_recipe(name) for name in SIZED}


def sized(images, *words, name="finetune_dinov2"):
    recipe = load_recipe(name, words)
    return with_settings(recipe, sized_settings(recipe, images))


def places(init, dataset):
    return [f"init={init}", f"data.root={dataset}", "model.resolution=16", "tracking.enabled=false"]


@pytest.mark.parametrize(
    ("images", "batch_size", "steps", "mixup", "drop_path"),
    [
        (72, 16, 100, 0, 0),
        (1000, 16, 313, 0, 0),
        (20_000, 128, 1875, 0.52, 0.098),
        (100_000, 512, 3907, 0.8, 0.15),
    ],
)
def test_the_batch_the_length_and_the_regularisation(images, batch_size, steps, mixup, drop_path):
    recipe = sized(images)
    assert (recipe.train.batch_size, recipe.train.total_steps(images)) == (batch_size, steps)
    assert (recipe.augment.mixup, recipe.model.drop_path) == (mixup, drop_path)


@given(name=st.sampled_from(SIZED), power=st.floats(0, 7), factor=st.floats(1, 3))
def test_more_images_never_give_a_smaller_batch_less_training_or_milder_crops(name, power, factor):
    def measures(images):
        recipe = with_settings(RECIPES[name], sized_settings(RECIPES[name], images))
        steps, batch_size = recipe.train.total_steps(images), recipe.train.batch_size
        assert steps >= 100
        return batch_size, steps * batch_size, -recipe.augment.min_area

    few, many = measures(int(10**power)), measures(int(factor * 10**power))
    assert all(a <= b for a, b in zip(few, many, strict=True))


def test_the_papers_recipes_for_one_dataset_are_not_sized():
    assert [name for name in recipe_names() if load_recipe(name).small_data] == SIZED
    assert sized(72, "small_data=false").train == RECIPES["finetune_dinov2"].train


def test_what_a_command_or_a_file_states_stays_even_if_it_is_the_recipes_value():
    Path("mine.yaml").write_text("base: finetune_dinov2\ntrain: {epochs: 2}\naugment.mixup: 0.8")
    recipe = sized(72, "train.batch_size=512", "augment.randaugment_magnitude=5", name="mine.yaml")
    assert (recipe.train.batch_size, recipe.train.total_steps(72)) == (512, 1)
    augment = recipe.augment
    assert (augment.mixup, augment.randaugment_ops, augment.cutmix) == (0.8, 2, 0)
    assert sized(72, "train.steps=7").train.steps == 7
    assert sized(1000, "train.batch_size=8").train.steps == 625


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("small_data.train.lrr=1", "small_data.train.lrr must be a number"),
        ("small_data.train.optimizer=sgd", "small_data.train.optimizer must be a number"),
        ("small_data.train.steps=5", "to which the recipe gives a number too"),
        ("small_data.train.batch_size=0", "invalid batch_size"),
        ("small_data.train.batch_size=few", "invalid batch_size"),
    ],
)
def test_a_bad_section_is_refused_at_any_size(setting, message):
    with pytest.raises(UserError, match=message):
        sized(10**6, setting)


@pytest.mark.slow
def test_a_run_says_its_sizes_and_resumes_by_its_command_or_its_config(cli, trained, dataset):
    words = [*places(trained, dataset), "train.checkpoint_every=95", "eval.every=100"]
    said = cli("finetune", *words).err
    assert "100 steps of 16 images" in said
    assert "sized for 100 images" in said
    assert " augment.mixup=0 " in said
    run = Path("runs/finetune_adamw")
    assert metrics(run)[-1]["val_top1"] == 1
    for copy, command in {"same": words, "config": [run / "config.yaml"]}.items():
        rewind(run, Path(copy), 95)
        assert "after step 95" in cli("finetune", *command, f"run.dir={copy}").err
        assert_identical(f"{copy}/final", run / "final")


def test_a_run_a_plan_and_a_sweep_size_alike_on_any_ranks(cli, trained, dataset):
    words = [*places(trained, dataset), "data.holdout=0.1", "small_data.train.epochs=40"]
    job = plan(["finetune_dinov2", *words], ranks=4)
    assert (job.steps, job.recipe.train.batch_size) == (225, 16)
    assert workload(load_recipe("finetune_dinov2", words), None, None).recipe == job.recipe
    for trial in Sweep.of("finetune_dinov2", words).resolve_jobs(ranks=1):
        assert (trial.steps, trial.recipe.augment) == (job.steps, job.recipe.augment)
    printed = cli("plan", "finetune_dinov2", *words, "--gpus-per-node=1", "--json").out
    assert json.loads(printed)["steps"] == 225


def test_the_default_recipe_takes_a_resnet_at_any_size(dataset):
    shape = [f"model.{key}=null" for key in ("width", "depth", "heads")]
    shape += ["model.name=resnet", "model.stages=[1]", "model.channels=32", "train.steps=1"]
    train(small(dataset, "resnet", *shape))
    recipe = load_recipe("finetune_adamw", places("resnet", dataset))
    for images in (100, 10**6):
        assert workload(recipe, images, None).model.kind == "resnet"
