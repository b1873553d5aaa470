"""The jobs of `gpu.py` that need a process of their own, which compiles everything itself and shares no cache."""

import dataclasses
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
from workloads import WORKLOADS

PUBLISHED_ROUNDS = 1500


def in_new_process(job, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, __file__, job.__name__, json.dumps(arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{job.__name__} ended with {done.returncode}: {done.stderr[-250:]}")
    return json.loads(done.stdout.splitlines()[-1])


def cifar(small):
    """The workload with its dropout, its clients, and a test set as large as a fifth of them."""
    workload = WORKLOADS["cifar"]
    if small:
        workload = dataclasses.replace(workload, sizes=(20,) * 10, cohort=2)
    clients = workload.clients()
    return workload, clients, {name: np.concatenate([c[name] for c in clients[: len(clients) // 5]]) for name in "xy"}


def prepare(workload, clients, test, **options):
    """The first state, and `play(state, rounds)`, which scores the test set after every tenth round and waits."""
    import jax
    from contenders import ours

    import fedjax_lib as fj

    algorithm, start, data = ours.start(workload, clients, test=test)
    options |= {"cohort_size": workload.cohort, "batch_size": workload.batch, "key": jax.random.key(0)}

    def play(state, rounds):
        return jax.block_until_ready(fj.simulate(algorithm, state, data, rounds=rounds, eval_every=10, **options))

    return start, play


def published_run(small):
    """pfl-research's benchmark. "In all" runs from NumPy's arrays to the result, with imports and compiling."""
    arrays = cifar(small)
    rounds = 10 if small else PUBLISHED_ROUNDS
    started = time.perf_counter()
    start, play = prepare(*arrays)
    play(start, rounds)
    compiled = time.perf_counter()
    _, history = play(start, rounds)
    return {
        "rounds": rounds,
        "seconds_in_all": compiled - started,
        "seconds_once_compiled": time.perf_counter() - compiled,
        "passed": bool(history["applied"].all()),
    }


def digests(small, checkpoint, resume):
    """Hashes of the state and of the history after 20 rounds, unbroken or from the checkpoint of the tenth.

    The process that does not `resume` writes that checkpoint.
    """
    import jax

    def digest(tree):
        return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))).hexdigest()

    def outcome(state, history):
        if not (history["applied"].all() and np.isfinite(history["global_loss"][-1])):
            raise RuntimeError("The run did not train, or was not scored.")
        return {"state": digest(state), "history": digest({name: column[-10:] for name, column in history.items()})}

    start, play = prepare(*cifar(small), max_rounds=20)
    found = {"unbroken": outcome(*play(start, 20))}
    if resume:
        with np.load(checkpoint) as saved:
            found["resumed"] = outcome(*play(jax.tree.structure(start).unflatten(saved.values()), 10))
    else:
        np.savez(checkpoint, *jax.tree.leaves(play(start, 10)[0]))
    return found


def same_bits(small):
    """Two processes play cifar, and the second also finishes the first's run from its checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = str(Path(folder) / "state.npz")
        first, second = (in_new_process(digests, small, checkpoint, resume) for resume in (False, True))
    same = {name: second[name] == first["unbroken"] for name in ("unbroken", "resumed")}
    return {**same, "passed": all(same.values())}


if __name__ == "__main__":
    job = {job.__name__: job for job in (published_run, digests)}[sys.argv[1]]
    print(json.dumps(job(*json.loads(sys.argv[2]))))
