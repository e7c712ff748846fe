"""What programs can be written against: commands and flags, recipes and keys, Python names."""

import importlib
import inspect
import pkgutil

import typer

PACKAGES = ("vitscale", "data_prep", "pretrain", "finetune", "launch")


def interface():
    from vitscale.recipes import KEYS, recipe_names

    from launch.cli import app

    commands = typer.main.get_command(app).commands
    return {
        "commands": {
            name: [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
            for name, command in commands.items()
        },
        "recipes": recipe_names(),
        "keys": KEYS,
        "python": dict(python_names()),
    }


def python_names():
    """Each public name as `module:name`, with its parameters if it can be called."""
    for package in map(importlib.import_module, PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if found.name.endswith("__main__"):
                continue
            module = importlib.import_module(found.name)
            source = f"\n{inspect.getsource(module)}"
            for name, value in public(vars(module)):
                if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
                    if value.__module__ != found.name:
                        continue
                elif f"\n{name} = " not in source and f"\n{name}: " not in source:
                    continue
                yield f"{found.name}:{name}", parameters(value)
                for member, _ in public(vars(value)) if inspect.isclass(value) else ():
                    yield f"{found.name}:{name}.{member}", parameters(getattr(value, member))


def public(namespace):
    return [(name, value) for name, value in namespace.items() if not name.startswith("_")]


def parameters(value):
    """Such as "job ranks= *more", where = marks one with a default; None if it has no signature."""
    if not str(getattr(value, "__module__", "")).startswith(PACKAGES) or not callable(value):
        return None
    try:
        signature = inspect.signature(value)
    except ValueError:  # An exception class, for one.
        return None
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return " ".join(
        f"{stars.get(each.kind, '')}{name}{'=' * (each.default is not each.empty)}"
        for name, each in signature.parameters.items()
    )
