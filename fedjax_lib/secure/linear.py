"""Secure linear aggregation under decentralised threshold additive homomorphic encryption (DTAHE), in our reading."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.errors import UsageError
from fedjax_lib.secure.committee import Committee, Variant
from fedjax_lib.secure.contract import Contract
from fedjax_lib.secure.protocol import (
    CLIENT,
    SERVER,
    Aborted,
    Dropouts,
    Outcome,
    as_inputs,
    as_integers,
    require_enough,
    require_room,
)

CONTRACT = "contract"


def linear_sum(
    inputs: ArrayLike,
    coefficients: ArrayLike | None = None,
    *,
    variant: Variant = "lattice",
    dropouts: Dropouts = (),
    threshold: int | None = None,
    max_coefficient: int = 127,
    budget: int = 1,
) -> Outcome:
    """A combination of the inputs that the server chooses and a contract checks. No party holds the secret key.

    It raises `Aborted` if too few clients are left, or if the contract rejects a query.

    Args:
        inputs: Whole numbers, one row a client.
        coefficients: A whole number for each client, by default 1. A matrix asks one query a row, as a dense layer
            does, and gives one total a row.
        variant: "curve" for ElGamal on Ed25519, or "lattice" for BFV.
        dropouts: The clients who never send their input, or a mapping to the first step that each misses: "keys",
            "shares", "input" or "decryption". If a chosen decryptor of the lattice variant is silent, the others
            encrypt afresh without it.
        threshold: How many clients it takes to decrypt. By default more than two thirds.
        max_coefficient: The largest magnitude that the contract accepts.
        budget: The number of queries that it accepts.
    """
    inputs = as_inputs(inputs)
    coefficients = np.ones(len(inputs), int) if coefficients is None else coefficients
    coefficients = as_integers("coefficients", coefficients, axes=[1, 2], meaning="one a client")
    if coefficients.shape[-1] != len(inputs):
        raise UsageError(f"coefficients must hold {len(inputs)} numbers a query; got shape {coefficients.shape}.")
    queries = np.atleast_2d(coefficients)
    committee = Committee(len(inputs), variant, threshold=threshold, dropouts=dropouts)
    for query in queries:
        require_room(inputs, committee.scheme.room, query)

    senders = committee.present["input"]
    answering = committee.present["decryption"]
    while True:
        contract = committee.open_contract(max_coefficient=max_coefficient, budget=budget)
        results = _ask(committee, contract, inputs, queries, senders)
        chosen = (senders if committee.scheme.fixes_decryptors else answering)[: committee.threshold]
        if not (silent := set(chosen) - set(answering)):
            break
        for client in set(chosen) - silent:  # These parts are wasted, as they were made for this very set.
            committee.partial(client, results[0], chosen, contract)
        senders = [client for client in senders if client not in silent]
    totals = {result: committee.decrypt(result, chosen, contract) for result in dict.fromkeys(results)}
    total = np.reshape([totals[result] for result in results], (*coefficients.shape[:-1], -1))
    return Outcome(total, tuple(senders), committee.costs)


def _ask(
    committee: Committee, contract: Contract, inputs: np.ndarray, queries: np.ndarray, senders: Sequence[int]
) -> list[bytes]:
    """Have the senders upload, and the contract accept the server's combinations."""
    costs = committee.costs
    results = []
    uploads = {client: costs.send(CLIENT, SERVER, committee.encrypt(inputs[client])) for client in senders}
    require_enough("input", uploads, committee.threshold, costs)
    for client, upload in uploads.items():
        with costs.working(CONTRACT):
            contract.register(client, upload)
        costs.send(CLIENT, CONTRACT, bytes(32))  # Its hash.
        costs.send(SERVER, CONTRACT, upload)
    for query in queries:
        coefficients = {client: int(query[client]) for client in senders}
        results.append(committee.combine(uploads, coefficients))
        costs.send(SERVER, CONTRACT, results[-1] + query[senders].astype(np.int32).tobytes())
        with costs.working(CONTRACT):
            accepted = contract.submit(uploads, coefficients, results[-1])
        if not accepted:
            raise Aborted(f"The contract rejected a query: {contract.rejection}.", costs)
    return results
