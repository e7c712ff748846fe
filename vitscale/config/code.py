"""The source of the code that a recipe names, and digests that tell when it has changed."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vitscale.config.schema import Recipe

# Every run computes with these, whatever its recipe names.
_CORE_PACKAGES = {"vitscale", "pretrain", "finetune", "launch", "data_prep", "torch"}
_INSTALLED = {"site-packages", "dist-packages"}


def code_sources(recipe: Recipe) -> dict[str, bytes]:
    """The source of each module that the recipe names, and the user's own that they import in turn.

    An installed module counts only if it is a named one, or lies in a named one's folder.
    """
    for plugin in recipe.plugins:
        _ = plugin.target  # Refuses a module that cannot be imported.
    named = [plugin.name.partition(":")[0] for plugin in recipe.plugins]
    files = filter(None, map(_file_of, named))
    homes = {file.parent for file in files if file.parent.name not in _INSTALLED}
    sources: dict[str, bytes] = {}
    waiting = [package for module in named for package in _with_packages(module)]
    while waiting:
        module = waiting.pop()
        if module in sources or not (file := _file_of(module)):
            continue
        if module in named or _INSTALLED.isdisjoint(file.parts) or homes & {*file.parents}:
            sources[module] = file.read_bytes()
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            waiting += _imports(sources[module], package)
    return dict(sorted(sources.items()))


def module_digest(source: bytes) -> str:
    """A digest of a module's source. Comments and layout do not change it."""
    return hashlib.sha256(ast.unparse(_parsed(source)).encode()).hexdigest()[:12]


def code_digest(recipe: Recipe) -> str | None:
    """A digest of all the recipe's code together, or None if it names none."""
    modules = [f"{name} {module_digest(text)}" for name, text in code_sources(recipe).items()]
    return hashlib.sha256("\n".join(modules).encode()).hexdigest()[:12] if modules else None


def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # A module that is imported only if it is needed may be unfinished.
        return ast.parse(repr(source))


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Every name that could be a module which the source imports, also inside its functions."""
    for node in ast.walk(_parsed(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_packages(alias.name)
        elif isinstance(node, ast.ImportFrom):
            base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            for alias in node.names:
                yield from _with_packages(".".join(filter(None, [*base, node.module, alias.name])))


def _with_packages(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _file_of(module: str) -> Path | None:
    """A module's Python file, found without importing it."""
    top, *inner = module.split(".")
    if top in _CORE_PACKAGES or top in sys.stdlib_module_names or top == "__main__":
        return None
    spec = None
    with suppress(ValueError):  # A module that was made in memory.
        spec = importlib.util.find_spec(top)
    if spec is None:
        return None
    candidates = [] if inner else [Path(spec.origin or "")]
    for folder in spec.submodule_search_locations or ():
        place = Path(folder, *inner)
        candidates += [place / "__init__.py", *([place.with_suffix(".py")] if inner else [])]
    return next((file for file in candidates if file.suffix == ".py" and file.is_file()), None)
