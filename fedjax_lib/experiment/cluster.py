"""How the processes of a run find one another, and end together when one of them fails."""

import contextlib
import ipaddress
import itertools
import json
import socket
import threading
from collections.abc import Iterator
from functools import partial

import jax
from jax._src.distributed import global_state  # Its key-value store answers while the devices are blocked.
from jaxlib import _jax

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import exits

_SECONDS_A_POLL = 0.5
_SECONDS_TO_FAIL_ALIKE = 2.0
_MILLISECONDS_TO_ANSWER = 300_000
_launches = itertools.count()


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Meet the other processes. With no settings, JAX reads them from the TPU pod, Slurm or MPI."""
    given = [setting is not None for setting in (coordinator, processes, process_id)]
    if any(given) and not all(given):
        raise UsageError("Give --coordinator, --processes and --process-id together, or only --distributed.")
    # By default JAX listens on every interface. The host's own name will not do: it is often 127.0.1.1.
    private = coordinator is not None and _is_loopback(_host_of(coordinator))
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if all(given) else None,
            coordinator_bind_address=coordinator if private else None,
        )
    except ValueError as error:
        raise UsageError(
            f"Cannot join the cluster: {error}\nCheck --coordinator, --processes and --process-id."
        ) from None


def offer_reachable_address() -> None:
    """CPUs exchange arrays through gloo, which listens on the host's own name unless it is given an address."""
    host = _host_of(global_state.coordinator_address or "")
    store = global_state.client
    assert store is not None
    if _is_loopback(host):
        address = _resolved(host)
    else:
        # The last process is the least likely to share the coordinator's host, and so its view of that name.
        if global_state.process_id == global_state.num_processes - 1:
            store.key_value_set("fedjax_lib/coordinator", _resolved(host) or "")
        if not _is_loopback(_resolved(socket.gethostname()) or "localhost"):
            return
        seen = store.blocking_key_value_get("fedjax_lib/coordinator", _MILLISECONDS_TO_ANSWER)
        address = seen and _own_address_towards(seen)
    if address:
        _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=address)


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """An error or a signal on one process ends the others, which would wait for it in their next collective."""
    alarm = _Alarm()
    done = threading.Event()

    def listen() -> None:
        while not done.wait(_SECONDS_A_POLL):
            # An error that all processes make is left to be raised by each.
            if (first := alarm.first()) and not done.wait(_SECONDS_TO_FAIL_ALIKE):
                _follow(*first)

    def part(status: int) -> None:
        alarm.sound(status, "it got a signal")
        jax.distributed.shutdown()  # Waits for the others, who abort if process 0 vanishes.

    (listener := threading.Thread(target=listen, daemon=True)).start()
    with exits.on_signals(), exits.before_leaving(part):
        try:
            yield
        except BaseException as error:
            status, reason = _verdict(error)
            alarm.sound(status, reason)
            if (first := alarm.first()) and first[2] != reason and status == exits.FAILED:
                _follow(*first)  # A lost connection is only the echo of the first error.
            raise
        finally:
            done.set()
            listener.join()


class _Alarm:
    """The first failure of a launch: the process, its exit status and its reason."""

    def __init__(self) -> None:
        assert global_state.client is not None
        self._store = global_state.client
        self._key = f"fedjax_lib/alarm/{next(_launches)}"

    def sound(self, status: int, reason: str) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another was first.
            self._store.key_value_set(self._key, json.dumps([global_state.process_id, status, reason]))

    def first(self) -> tuple[int, int, str] | None:
        try:
            return json.loads(self._store.key_value_try_get(self._key))
        except jax.errors.JaxRuntimeError:
            return None


def _follow(process: int, status: int, reason: str) -> None:
    prefix, verb = ("Stopped", "ended") if status == exits.INTERRUPTED else ("Error", "failed")
    exits.leave(status, f"{prefix}: process {process} {verb}: {reason.rstrip('.')}.")


def _verdict(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt):
        return exits.INTERRUPTED, "it got a signal"
    if isinstance(error, UsageError):
        return exits.MISUSED, str(error)
    return exits.FAILED, f"{type(error).__name__}: {error!s:.2000}"


def _host_of(coordinator: str) -> str:
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise UsageError(f"--coordinator must be HOST:PORT, such as node0:7000; got {coordinator!r}.")
    return host.strip("[]")


def _is_loopback(host: str) -> bool:
    """As it is written: no name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def _resolved(host: str) -> str | None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def _own_address_towards(address: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # Chooses a route, and sends nothing.
        return probe.getsockname()[0]
