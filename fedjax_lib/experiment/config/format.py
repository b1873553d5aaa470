"""The version of what is stored. This module must not import JAX."""

from pathlib import Path

from fedjax_lib.errors import UsageError

FORMAT = 1
"""The version of the layout of run and study folders, with their configs and checkpoints."""


def require_readable(subject: str | Path, version: object) -> None:
    """Refuse what a later release wrote."""
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(f"{subject} has format {version}; this version reads up to {FORMAT}. Upgrade it.")
