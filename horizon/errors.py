"""The failures that Horizon reports in one line, without a traceback."""


class HorizonError(Exception):
    """A run that cannot go on, such as a full disk or a diverged loss. The command exits with status 1."""


class UsageError(HorizonError, ValueError):
    """A mistake in what the user gave. The message names the cause and the fix; the command exits with status 2."""


class LogitsError(HorizonError):
    """Logits that are not finite, from which no token can be drawn. In training, the sign of diverged weights."""


def first_paragraph(error: BaseException) -> str:
    """Enough of a library's message to quote on one line."""
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300]
