"""A key that no party holds: the clients make it together, and any `threshold` of them can decrypt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError
from fedjax_lib.secure import shamir
from fedjax_lib.secure.contract import Contract
from fedjax_lib.secure.elgamal import CurveScheme
from fedjax_lib.secure.lattice import LatticeScheme
from fedjax_lib.secure.ledger import digest
from fedjax_lib.secure.links import KeyPair, SecureLinks
from fedjax_lib.secure.protocol import (
    CLIENT,
    SERVER,
    Aborted,
    Costs,
    Dropouts,
    as_integers,
    attendance,
    require_enough,
    threshold_of,
)

Variant = Literal["curve", "lattice"]
Scheme = CurveScheme | LatticeScheme
STEPS = ("keys", "shares", "input", "decryption")
_SCHEMES: dict[str, Callable[[], Scheme]] = {"curve": CurveScheme, "lattice": LatticeScheme}


def make_scheme(variant: Variant) -> Scheme:
    checks.choice("variant", variant, _SCHEMES)
    return _SCHEMES[variant]()


def require_decryptable(scheme: Scheme, threshold: int) -> None:
    if threshold > (scheme.most_decryptors or threshold):
        raise UsageError(
            f"threshold comes to {threshold} clients, and this variant allows {scheme.most_decryptors}. "
            "Lower it, or use variant='curve'."
        )


class Committee:
    """Clients who have made a joint key, each with its share of the secret.

    Args:
        clients: How many there are.
        variant: "curve" for ElGamal on Ed25519, or "lattice" for BFV.
        threshold: How many it takes to decrypt. By default more than two thirds.
        dropouts: As in `linear_sum`. Only those who finish the step "shares" enter the key.
    """

    def __init__(
        self, clients: int, variant: Variant = "lattice", *, threshold: int | None = None, dropouts: Dropouts = ()
    ) -> None:
        checks.count("clients", clients)
        self.scheme = make_scheme(variant)
        self.threshold = threshold_of(threshold, clients)
        self.costs = Costs()
        require_decryptable(self.scheme, self.threshold)
        self.present = attendance(clients, dropouts, STEPS)
        self._answered: set[tuple[int, str]] = set()
        scheme = self.scheme
        costs = self.costs

        costs.send(SERVER, CLIENT, scheme.common, copies=clients)
        with costs.working(CLIENT):
            keys = {client: KeyPair(client) for client in self.present["keys"]}
            secrets = {client: scheme.secret() for client in keys}
            parts = {client: costs.send(CLIENT, SERVER, scheme.public_part(secrets[client])) for client in keys}
        directory = {client: costs.send(CLIENT, SERVER, pair.public) for client, pair in keys.items()}
        require_enough("keys", directory, self.threshold, costs)
        costs.send(SERVER, CLIENT, b"".join(directory.values()), copies=len(directory))

        with costs.working(CLIENT):
            links = {each: SecureLinks(keys[each], directory, b"fedjax_lib dtahe") for each in self.present["shares"]}
            self._shares = self._exchange_shares(secrets, links)
        require_enough("shares", links, self.threshold, costs)
        with costs.working(SERVER):
            self.key = costs.send(SERVER, CLIENT, scheme.joint_key([parts[each] for each in links]), len(links))

    def encrypt(self, values: ArrayLike) -> bytes:
        with self.costs.working(CLIENT):
            return self.scheme.encrypt(self.key, as_integers("values", values, axes=[1], meaning="in one row"))

    def combine(self, ciphertexts: Mapping[int, bytes], coefficients: Mapping[int, int]) -> bytes:
        with self.costs.working(SERVER):
            return self.scheme.combine([ciphertexts[each] for each in coefficients], [*map(int, coefficients.values())])

    def open_contract(self, **terms: int) -> Contract:
        """A contract for one set of inputs. See `Contract` for the terms."""
        return Contract(self.scheme.combine, self.threshold, **terms)

    def partial(self, client: int, result: bytes, decryptors: Sequence[int], contract: Contract) -> bytes:
        """One client's part of a decryption, which it gives only for a result that the contract has accepted."""
        if not contract.has_accepted(result):
            raise Aborted(f"Client {client} decrypts only what the contract has accepted.", self.costs)
        request = client, digest(self.scheme.request(result))
        if self.scheme.fixes_decryptors and request in self._answered:  # Two answers would let their noise cancel.
            raise Aborted(f"Client {client} never answers twice for one ciphertext. Encrypt afresh.", self.costs)
        self._answered.add(request)
        self.costs.send(SERVER, CLIENT, result + np.array(decryptors, np.uint32).tobytes())
        with self.costs.working(CLIENT):
            weight = shamir.recovery_weights(decryptors, self.scheme.modulus)[decryptors.index(client)]
            return self.costs.send(CLIENT, SERVER, self.scheme.partial(self._shares[client], result, weight))

    def decrypt(self, result: bytes, decryptors: Sequence[int], contract: Contract) -> np.ndarray:
        """The plaintext of an accepted result, from the parts of the first `threshold` of the `decryptors`."""
        decryptors = [int(each) for each in dict.fromkeys(decryptors) if each in self._shares][: self.threshold]
        require_enough("decryption", decryptors, self.threshold, self.costs)
        partials = [self.partial(client, result, decryptors, contract) for client in decryptors]
        with self.costs.working(SERVER):
            return self.scheme.decrypt(result, partials, shamir.recovery_weights(decryptors, self.scheme.modulus))

    def _exchange_shares(
        self, secrets: Mapping[int, np.ndarray], links: Mapping[int, SecureLinks]
    ) -> dict[int, np.ndarray]:
        """Each client's sum of the shares that it was dealt, which is a share of the sum of the secrets."""
        costs = self.costs
        prime = self.scheme.modulus
        holders = self.present["keys"]
        width = shamir.width_of(prime)
        sums = {client: np.zeros(1, object) for client in links}
        for sender, link in links.items():
            shares = dict(zip(holders, shamir.split(secrets[sender], holders, self.threshold, prime), strict=True))
            sums[sender] = sums[sender] + shares.pop(sender)
            for receiver, share in shares.items():
                letter = costs.send(CLIENT, SERVER, link.seal(receiver, shamir.to_bytes(share, width)))
                if receiver in links:
                    text = links[receiver].open(sender, costs.send(SERVER, CLIENT, letter))
                    sums[receiver] = sums[receiver] + shamir.from_bytes(text, width)
        return {client: total % prime for client, total in sums.items()}
