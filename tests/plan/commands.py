"""`horizon plan`, called as from a shell."""

import contextlib
import io
import json

import pytest

from horizon import cli


def plan_text(recipe, *words, status=0):
    output = io.StringIO()
    errors = output if status else io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors), pytest.raises(SystemExit) as stop:
        cli.main(["plan", str(recipe), *words])
    assert (stop.value.code or 0) == status, words
    return output.getvalue()


def plan_report(recipe, *words):
    return json.loads(plan_text(recipe, "--json", *words))
