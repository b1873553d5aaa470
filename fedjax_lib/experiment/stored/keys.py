"""The secret keys from which private runs draw their noise and their cohorts.

Whoever has a run's key can subtract its noise. So the key lies outside the run folder, which holds only its name.
"""

import dataclasses
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs

from fedjax_lib.core.exchange.sampling import uniform
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import multihost
from fedjax_lib.experiment.building.assemble import Experiment
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.stored.folder import RunFolder

_KEY_BYTES = 32
_NAME_BYTES = 16


def keyed(experiment: Experiment, folder: RunFolder, say: Callable[[str], None]) -> Experiment:
    """`experiment` with the secret key of the run in `folder`, if it needs one."""
    if not experiment.algorithm.is_private:
        return experiment
    if experiment.config._predates_secret_keys:
        experiment = _as_first_released(experiment)
    if experiment.config.repeatable:
        return experiment
    secret = (_stored_key(folder, say) or _new_key(folder)) if multihost.is_primary() else bytes(_KEY_BYTES)
    words = multihost.broadcast(np.frombuffer(secret, "<u4"))[: jax.random.key_data(experiment.key).size]
    return dataclasses.replace(experiment, secret_key=jax.random.wrap_key_data(jnp.asarray(words)))


def keys_folder() -> Path:
    """`FEDJAX_LIB_KEYS`, or one in the user's state folder, which unlike the cache is not cleared or shared."""
    return Path(os.environ.get("FEDJAX_LIB_KEYS") or platformdirs.user_state_path("fedjax_lib") / "keys").expanduser()


def _stored_key(folder: RunFolder, say: Callable[[str], None]) -> bytes | None:
    if not folder.config.is_file():
        return None
    name = folder.key_name.read_text("ascii", "replace").strip() if folder.key_name.is_file() else ""
    file = keys_folder() / name
    if re.fullmatch("[0-9a-f]+", name) and os.access(file, os.R_OK) and len(secret := file.read_bytes()) == _KEY_BYTES:
        return secret
    say(
        f"The secret key of {folder.path} is not in {keys_folder()}, so further rounds draw from a new one. "
        "Epsilon holds, but they differ from those of an unbroken run."
    )
    return None


def _new_key(folder: RunFolder) -> bytes:
    secret = secrets.token_bytes(_KEY_BYTES)
    file = keys_folder() / secrets.token_hex(_NAME_BYTES)
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(secret)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise UsageError(
            f"Cannot keep the run's secret key in {file.parent}: {error.strerror}. "
            "Set FEDJAX_LIB_KEYS to a folder of your own that you never publish."
        ) from None
    folder.write(folder.key_name, file.name + "\n")
    return secret


def _as_first_released(experiment: Experiment) -> Experiment:
    """Such a run drew from its seed, and by default drew uniformly."""
    config = experiment.config.model_copy(update={"repeatable": True})
    sampler = experiment.sampler
    if sampler is None and experiment.algorithm.sampler is None:
        config.sampler = validate(Request({"sampler": {"name": "uniform"}}, {})).sampler
        sampler = uniform()
    return dataclasses.replace(experiment, config=config, sampler=sampler)
