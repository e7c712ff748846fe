"""Lists the built-in recipes under a command's help."""

from typing import Any

from typer.core import TyperCommand


class CommandWithRecipes(TyperCommand):
    """A command whose help lists the recipes of the stage that it is named after.

    Recipes are read only when help is asked for.
    """

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from launch.stages import stage_of
        from vitscale.config.recipes import load_recipe, recipe_names, recipe_summary

        names = [name for name in recipe_names() if stage_of(load_recipe(name)).name == self.name]
        with formatter.section("Built-in recipes"):
            formatter.write_dl([(name, recipe_summary(name)) for name in names])
