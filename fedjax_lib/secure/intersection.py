"""Private set intersection by Diffie-Hellman, which aligns the rows of parties who hold different columns."""

import numbers
import secrets
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_lib.errors import UsageError
from fedjax_lib.secure import edwards
from fedjax_lib.secure.protocol import Costs

ACTIVE = "active"
PASSIVE = "passive"
_DOMAIN = b"fedjax_lib set intersection\0"


class Alignment(NamedTuple):
    """The ids that all parties hold, sorted as text, and for each party the rows at which it holds them."""

    ids: tuple[str, ...]
    rows: tuple[np.ndarray, ...]
    costs: Costs


def intersect(active: Iterable[str | int], *passive: Iterable[str | int]) -> Alignment:
    """Find the ids that all parties hold, while none shows its others.

    The active party learns the size of each other set, and its own intersection with each. The others learn the
    size of its set, and the common ids.

    Ids are strings or whole numbers, and are compared as text in Unicode's form NFC without surrounding white space.
    So 7 and "7" are one id, and "007" is another. Of an id that a party repeats, the first row counts.
    """
    if not passive:
        raise UsageError("intersect needs the ids of at least two parties.")
    costs = Costs()
    own = _first_rows(active)
    others = [_first_rows(ids) for ids in passive]
    parties = []
    matches = []
    for ids in others:
        with costs.working(ACTIVE):
            asker = BlindingParty(own)
            request = costs.send(ACTIVE, PASSIVE, asker.blinded_ids())
        with costs.working(PASSIVE):
            parties.append(party := BlindingParty(ids))
            answer, offer = (costs.send(PASSIVE, ACTIVE, each) for each in (party.blind(request), party.blinded_ids()))
        with costs.working(ACTIVE):
            places = {point: place for place, point in enumerate(edwards.points_in(asker.blind(offer)))}
            pairs = zip(asker.ids, edwards.points_in(answer), strict=True)
            matches.append({name: places[point] for name, point in pairs if point in places})

    common = sorted(set(own).intersection(*matches))
    rows = [[own[name] for name in common]]
    for party, ids, found in zip(parties, others, matches, strict=True):
        told = costs.send(ACTIVE, PASSIVE, np.array([found[name] for name in common], np.uint32))
        rows.append([ids[party.ids[place]] for place in told])
    return Alignment(tuple(common), tuple(np.array(each, np.int64) for each in rows), costs)


class BlindingParty:
    """One side of one run, with a fresh secret, and its `ids` in a secret order."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._secret = edwards.random_scalar()
        shuffled = list(ids)
        secrets.SystemRandom().shuffle(shuffled)
        self.ids: Sequence[str] = shuffled

    def blinded_ids(self) -> bytes:
        return self.blind(b"".join(edwards.from_hash(_DOMAIN + name.encode()) for name in self.ids))

    def blind(self, points: bytes) -> bytes:
        return b"".join(edwards.multiply(self._secret, point) for point in edwards.points_in(points))


def _first_rows(ids: Iterable[str | int]) -> dict[str, int]:
    if isinstance(ids, str | bytes):
        raise UsageError(f"A party's ids must be a list; got the one string {ids!r}.")
    rows: dict[str, int] = {}
    for row, name in enumerate(ids.tolist() if hasattr(ids, "tolist") else ids):
        is_id = isinstance(name, str | numbers.Integral) and not isinstance(name, bool)
        if not (text := unicodedata.normalize("NFC", str(name)).strip()) or not is_id:
            raise UsageError(f"ids must be whole numbers or strings that are not blank; got {name!r} in row {row}.")
        rows.setdefault(text, row)
    return rows
