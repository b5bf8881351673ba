"""The releases of torch and transformers that Horizon is tested with, and what a user is told about others.

Horizon relies on private names of both. Its requirements have no upper bound, since most releases keep those names.
"""

import functools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version

from horizon.errors import UsageError, first_paragraph

logger = logging.getLogger(__name__)

TESTED = {"torch": ((2, 11), (2, 16)), "transformers": ((5, 17), (5, 27))}
"""The oldest and the newest release of each on which the CPU tests have passed."""


@functools.cache
def warn_if_untested(**versions: str) -> None:
    """Once for a process, given each package's version."""
    for package, (oldest, newest) in TESTED.items():
        release = tuple(map(int, re.findall(r"\d+", versions[package])[:2]))
        if not oldest <= release <= newest:
            logger.warning(
                "Horizon has not been tested with %s %s. Check your model with `horizon verify`, or run %s",
                package,
                versions[package],
                _install_command(package),
            )


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Turns a name that the installed torch or transformers lacks into a message that names a release which has it."""
    try:
        yield
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package not in TESTED:
            raise
        cause = str(error).removesuffix(f" ({error.path})")
        raise UsageError(
            f"Horizon cannot run on {package} {installed(package)} ({cause}): run {_install_command(package)}"
        ) from error


def missing_extra(error: ImportError) -> str:
    """What to install, given transformers' complaint that a processor lacks a package."""
    if "torchvision" not in str(error).lower():
        return first_paragraph(error)
    return "it needs torchvision. For images, install Horizon's vision extra: pip install '.[vision]'"


def installed(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "(not installed)"


def _install_command(package: str) -> str:
    major, minor = TESTED[package][1]
    return f"pip install '{package}=={major}.{minor}.*'"
