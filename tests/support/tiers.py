"""Which methods each tier of tests plays."""

import pytest

# The quick tier plays the methods that strain the core most; CI plays all.
QUICK = {"fedavg", "scaffold", "ditto", "pfedhn", "centralized"}
# But CI gives the costliest tests to these alone; `make test-all` gives them to all.
STRAINING = QUICK | {"term", "glfc", "vhfl", "gossip", "dp_fedavg"}


def exhaustive_unless_straining(name):
    return [] if name in STRAINING else [pytest.mark.exhaustive]
