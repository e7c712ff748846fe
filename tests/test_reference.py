"""The generated references and the JSON schema of recipes."""

import jsonschema
import pytest
from omegaconf import OmegaConf

from tests.support.runs import CHECKOUT
from vitscale.cli.reference import generated_files
from vitscale.config.json_schema import recipe_schema
from vitscale.config.recipes import RECIPES, dump_recipe, load_recipe, recipe_names
from vitscale.config.schema import declared_keys


def problems(text):
    content = OmegaConf.to_container(OmegaConf.create(text))
    return [
        e.message for e in jsonschema.Draft202012Validator(recipe_schema()).iter_errors(content)
    ]


def test_the_generated_files_are_current():
    stale = [f for f, text in generated_files().items() if (CHECKOUT / f).read_text() != text]
    assert not stale, "Run: make docs"


def test_every_key_says_what_it_means():
    assert [key for key, field in declared_keys().items() if not field.description] == []


@pytest.mark.slow
def test_the_schema_accepts_real_recipes():
    jsonschema.Draft202012Validator.check_schema(recipe_schema())
    for file in [*RECIPES.glob("*.yaml"), CHECKOUT / "examples/recipe.yaml"]:
        assert problems(file.read_text()) == [], file
        assert problems(dump_recipe(load_recipe(str(file)))) == [], file


@pytest.mark.parametrize(
    "text",
    [
        "trian: {}",
        "train: {lrr: 1}",
        "train: {lr: -1}",
        "train: {loss: focal}",
        "train: {zero_stage: 4}",
        "model: {resolution: large}",
    ],
)
def test_the_schema_finds_mistakes(text):
    assert problems(text)


@pytest.mark.slow
def test_help_lists_each_recipe_under_its_stage(cli):
    pretraining, finetuning = (cli(stage, "--help").out for stage in ("pretrain", "finetune"))
    for name in recipe_names():
        expected = ("finetune" not in name, "finetune" in name)
        assert (f"\n  {name} " in pretraining, f"\n  {name} " in finetuning) == expected, name
