"""Ways to deal rows out, none of which loops over clients or examples."""

import numpy as np

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def rows_by_group(groups: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The rows of each value that occurs, in order of value, and shuffled within each."""
    order = np.lexsort((rng.random(len(groups)), groups))
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def ranks_within(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's place in a random order of its group."""
    return _ranks(groups, rng.random(len(groups)))


def ranks_stratified(groups: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Like `ranks_within`, but each class is spread evenly from the first places to the last."""
    classes, counts = np.unique(labels, return_inverse=True, return_counts=True)[1:]
    return _ranks(groups, (ranks_within(classes, rng) + 0.5) / counts[classes])


def ranks_by_own_rows(groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Like `ranks_within`, but no group's order depends on how many rows the others have.

    A group's rows step round a circle by the golden ratio, from a random start of its own.
    """
    starts = rng.random(count + 1)[groups]
    places = _ranks(groups, np.arange(len(groups)))
    return _ranks(groups, (starts + places * _GOLDEN_RATIO) % 1)


def ranks_by_bout(bouts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's place in an order that keeps a bout's rows together. Any part of it is spread evenly over the data."""
    return _ranks(np.zeros_like(bouts), (rng.random() + bouts * _GOLDEN_RATIO) % 1)


def _ranks(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    order = np.lexsort((keys, groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def apportion(total: int, weights: np.ndarray, least: int = 0) -> np.ndarray:
    """Whole numbers that add up to `total`: `least` each, and the rest in proportion to `weights`."""
    spare = total - least * len(weights)
    bounds = np.rint(np.cumsum(weights / weights.sum()) * spare).astype(np.int64)
    return least + np.diff(np.minimum(bounds[:-1], spare), prepend=0, append=spare)


def fill_up(owners: np.ndarray, labels: np.ndarray, clients: int, least: int, rng: np.random.Generator) -> np.ndarray:
    """Move rows from the largest clients to those with fewer than `least`."""
    missing = np.maximum(least - np.bincount(owners, minlength=clients), 0)
    if missing.any():
        # The highest ranks are the largest clients' surplus. Handed out by label, they keep the skew.
        given = np.argsort(-ranks_within(owners, rng), kind="stable")[: missing.sum()]
        takers = rng.permutation(clients)
        owners[given[np.argsort(labels[given], kind="stable")]] = np.repeat(takers, missing[takers])
    return owners


def fill_quotas(labels: np.ndarray, quotas: np.ndarray, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """The owner of each row, when every client draws a mix of labels and fills its quota from what remains.

    A pass fills every quota or uses up a label, so there are no more passes than labels.
    """
    remaining = np.bincount(labels)
    quotas = quotas.copy()
    # In logarithms, so that a tiny alpha still ranks the labels that are left once the favourite is gone.
    shape = len(quotas), len(remaining)
    preference = np.log(rng.gamma(alpha + 1, size=shape)) + np.log1p(-rng.random(shape)) / alpha
    takers = []
    taken = []
    while (short := np.flatnonzero(quotas)).size:
        left = np.flatnonzero(remaining)
        mix = preference[np.ix_(short, left)]
        mix = np.exp(mix - mix.max(axis=1, keepdims=True))
        wanted = rng.multinomial(quotas[short], mix / mix.sum(axis=1, keepdims=True))
        rows, columns = np.nonzero(wanted)
        clients, wishes = (np.repeat(each, wanted[rows, columns]) for each in (short[rows], left[columns]))
        granted = ranks_within(wishes, rng) < remaining[wishes]
        takers.append(clients[granted])
        taken.append(wishes[granted])
        quotas -= np.bincount(takers[-1], minlength=len(quotas))
        remaining -= np.bincount(taken[-1], minlength=len(remaining))
    owners = np.empty(len(labels), np.int64)
    owners[np.concatenate(rows_by_group(labels, rng))] = np.concatenate(takers)[
        np.argsort(np.concatenate(taken), kind="stable")
    ]
    return owners
