"""Counts the recipes in a folder that convert, and whose output converts to itself.

Usage: python -m benchmarks.recipes FOLDER
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from horizon.config.recipe import read_recipe
from horizon.config.schema import RecipeError
from horizon.config.writing import recipe_text
from horizon.errors import UsageError


def problems_of(path: Path, scratch: Path) -> list[str]:
    try:
        recipe = read_recipe(path)
        scratch.write_text(text := recipe_text(recipe), encoding="utf-8")
        again = read_recipe(scratch)
    except UsageError as error:
        return list(error.args) if isinstance(error, RecipeError) else [str(error)]
    return [] if again.args == recipe.args and recipe_text(again) == text else ["Its output converts to another."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Recipes, counted by the start of their names, up to a hyphen.")
    folder = parser.parse_args().folder
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".yaml", ".yml"))
    if not paths:
        parser.error(f"{folder} holds no YAML file")
    total: Counter[str] = Counter()
    converted: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for path in paths:
            problems = problems_of(path, Path(scratch, "recipe.yaml"))
            for problem in problems:
                print(f"{path.name}: {problem}")
            for group in (path.name.partition("-")[0], "all"):
                total[group] += 1
                converted[group] += not problems
    for group, count in total.items():
        print(f"{group}: {converted[group]} of {count} convert ({converted[group] / count:.1%})")


if __name__ == "__main__":
    main()
