"""DTAHE's contract, which decides what the clients may decrypt."""

import numbers
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError
from fedjax_lib.secure.ledger import Ledger, digest


class Contract:
    """A state machine that holds the server's deposit and checks its queries. Every move goes on its `ledger`.

    Args:
        combine: `(ciphertexts, coefficients) -> ciphertext`, by which it recomputes a query.
        threshold: The fewest coefficients of a query that are not zero.
        max_coefficient: The largest magnitude of a coefficient. Very uneven ones expose single inputs.
        budget: How many queries these inputs may answer.
        deposit: What the server loses with its first bad query, after which none is accepted.
    """

    def __init__(
        self,
        combine: Callable[[Sequence[bytes], Sequence[int]], bytes],
        threshold: int,
        *,
        max_coefficient: int = 127,
        budget: int = 1,
        deposit: int = 100,
    ) -> None:
        terms = {"threshold": threshold, "max_coefficient": max_coefficient, "budget": budget, "deposit": deposit}
        for name, value in terms.items():
            checks.count(name, value)
        if max_coefficient > 2**16:
            raise UsageError(f"max_coefficient must be at most 65,536; got {max_coefficient}.")
        self._combine = combine
        self._threshold = threshold
        self._max_coefficient = max_coefficient
        self.budget = budget
        self.deposit = deposit
        self.ledger = Ledger()
        self.rejection: str | None = None
        self._hashes: dict[int, str] = {}
        self._queries: list[list[int]] = []
        self._results: set[str] = set()
        self.ledger.append({"event": "opened", **{name: int(value) for name, value in terms.items()}})

    def register(self, client: int, ciphertext: bytes) -> None:
        """Hold the hash of a client's upload."""
        if client in self._hashes or self._queries:
            raise UsageError(f"Client {client} may register one ciphertext, and only before the first query.")
        self._hashes[client] = digest(ciphertext)
        self.ledger.append({"event": "registered", "client": int(client), "ciphertext": self._hashes[client]})

    def submit(self, ciphertexts: Mapping[int, bytes], coefficients: Mapping[int, int], result: bytes) -> bool:
        """Whether the server's query is accepted. If not, its deposit is lost and `rejection` says why."""
        query = {"coefficients": {str(client): str(a) for client, a in coefficients.items()}, "result": digest(result)}
        self.rejection = self._objection(ciphertexts, coefficients, result)
        if self.rejection is None:
            self._queries.append(self._row(coefficients))
            self._results.add(digest(result))
            self.ledger.append({"event": "accepted", **query})
        else:
            self.ledger.append({"event": "rejected", "reason": self.rejection, "forfeit": int(self.deposit), **query})
            self.deposit = 0
        return self.rejection is None

    def has_accepted(self, result: bytes) -> bool:
        return digest(result) in self._results

    def _objection(self, uploads: Mapping[int, bytes], coefficients: Mapping[int, int], result: bytes) -> str | None:
        if not self.deposit:
            return "the deposit is already forfeited"
        if len(self._queries) >= self.budget:
            return f"these inputs have answered their budget of {self.budget}"
        if any(each not in uploads or digest(uploads[each]) != self._hashes.get(each) for each in coefficients):
            return "a ciphertext is not the one that its client registered"
        if any(not isinstance(a, numbers.Integral) or abs(a) > self._max_coefficient for a in coefficients.values()):
            return f"a coefficient is not a whole number within {self._max_coefficient} of zero"
        if np.count_nonzero(row := self._row(coefficients)) < self._threshold:
            return f"fewer than {self._threshold} coefficients are not zero"
        if self._queries and _isolates(np.array([*self._queries, row])):
            return "together with earlier queries it would reveal one client's input"
        if result != self._combine([uploads[each] for each in coefficients], [int(a) for a in coefficients.values()]):
            return "the result is not that combination of the ciphertexts"
        return None

    def _row(self, coefficients: Mapping[int, int]) -> list[int]:
        return [int(coefficients.get(client, 0)) for client in self._hashes]


def _isolates(queries: np.ndarray) -> bool:
    """Whether the rows combine to a unit vector, which is so just if taking some column away lowers their rank."""
    rank = np.linalg.matrix_rank(queries)
    return any(np.linalg.matrix_rank(queries * others) < rank for others in ~np.eye(queries.shape[1], dtype=bool))
