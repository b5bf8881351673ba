"""Takes the secrets out of settings that are to be written down."""

import os
import re
from typing import Any

REDACTED = "REDACTED"

_SECRET_NAME = r"(?:token|secret|password|passwd|api[_-]?key|access[_-]?key|signature|sig|credentials?)"
_SECRETS = re.compile(
    r"""
    (?<=://) [^\s/:@]* : \S* (?=@)                      # A user and a password, which may hold / or @.
    | (?<=://) [^\s/]+ (?=@)                            # A user alone, which is often a token.
    | (?<![a-z0-9]) (?: hf_[a-z0-9]{20,} | gh[pousr]_[a-z0-9]{20,} | github_pat_\w{20,} | glpat-[\w-]{20,}
        | sk-(?=[\w-]*[a-z0-9]{20})[\w-]+ | wandb_v1_\w{20,} | (?-i:A[KS]IA[A-Z0-9]{16})
        | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+ )         # Tokens that their issuers mark.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_AFTER_A_PREFIX = re.compile(
    rf"""(
    https?://[^\s?#]*[?#]                               # A query or a fragment.
    | ://[^\s?]*\?(?=\S*=)                              # With other schemes, ? may also be a glob's.
    ) \S+
    | ((?<![a-z0-9])(?<!eos_|bos_|pad_){_SECRET_NAME}=) [^\s&;,]+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(rf"(^|_)({_SECRET_NAME}|key)$", re.IGNORECASE)
_SHORTEST_SECRET = 8


def redacted(value: Any) -> Any:
    """A copy of lists, mappings and scalars, with `REDACTED` in place of each secret in their text."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, REDACTED)
    return _AFTER_A_PREFIX.sub(lambda match: (match[1] or match[2]) + REDACTED, _SECRETS.sub(REDACTED, value))
