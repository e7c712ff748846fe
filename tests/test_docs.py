"""The manual's commands are ones that the program accepts, and its links lead somewhere."""

import re
import shlex

import pytest
import typer

from tests.support.runs import CHECKOUT
from vitscale.cli import app
from vitscale.cli.training import split_recipe
from vitscale.config.recipes import load_recipe
from vitscale.errors import UserError
from vitscale.tools.sweep.trials import split_values

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]
COMMANDS = typer.main.get_command(app).commands
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(
    r"(?:\bvitscale (?=[a-z])|launch/(?=\w+\.sh ))([\w-]+)(?:\.sh)?((?:'[^'\n]*'|[^|>)\n])*)"
)


def commands(page):
    blocks = (code for kind, code in CODE_BLOCK.findall(page.read_text()) if kind == "sh")
    script = re.sub(r"\\\n|#.*|2>&1", "", "\n".join(blocks))
    return [(name, shlex.split(rest)) for name, rest in COMMAND.findall(script)]


def check(name, arguments):
    words = list(COMMANDS[name].make_context(name, arguments).params.get("words") or ())
    if name == "submit":
        words = [word for word in words if word not in ("pretrain", "finetune")]
    if name == "sweep":
        words = [split_values(word)[0] for word in words]
    recipe, overrides = split_recipe("pretrain", words)
    if words and "my_code:" not in "".join(words):  # tests/extending/test_guide.py runs those.
        load_recipe("tiny" if recipe.endswith(".yaml") else recipe, overrides)


def test_every_command_has_real_flags_recipes_and_keys():
    found = [each for page in PAGES for each in commands(page)]
    assert len(found) > 80
    for name, arguments in found:
        check(name, arguments)


@pytest.mark.parametrize("words", ["tiny train.lrr=1", "tinny", "tiny --device 2"])
def test_a_wrong_command_would_be_noticed(words):
    with pytest.raises(UserError):
        check("pretrain", words.split())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_within_the_project_has_a_target():
    for page in PAGES:
        text = CODE_BLOCK.sub("", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
