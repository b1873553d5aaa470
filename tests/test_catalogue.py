"""What the methods' docstrings say of them is complete, agrees with their code, and is what the manual shows."""

import runpy
import types

import pytest
from manual import ROOT

import fedjax_lib as fj
from fedjax_lib import algorithms

catalogue = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/catalogue.py")))
AMONG_PARTIES = {"vertical", "vertical_rl"}  # What each party keeps is its part of the parameters.


def hooks_of(name):
    algorithm = catalogue.built(name)
    return [each.method for each in [stage.algorithm for stage in algorithm.stages] or [algorithm]]


@pytest.mark.parametrize("name", algorithms.__all__)
def test_clients_keep_nothing_exactly_where_the_docstring_says_so(name):
    keeps = name in AMONG_PARTIES or any(method.client_state for method in hooks_of(name))
    assert catalogue.keeps_nothing(name) == (not keeps)


@pytest.mark.parametrize("name", algorithms.__all__)
def test_a_method_that_is_said_to_need_no_more_than_fedavg_does_not(name):
    entries, plain = catalogue.read(name)[1], catalogue.read("fedavg")[1]
    (fedavg,), methods = hooks_of("fedavg"), hooks_of(name)
    needs_more = {
        "Travels": any(method.uploads != {fj.Role.DELTA} for method in methods),
        "Server holds": any(
            method.server_state.keys() - fedavg.server_state.keys() or method.channel.keep_replies for method in methods
        ),
    }
    assert [entry for entry, more in needs_more.items() if more and entries[entry] == plain[entry]] == []


def test_a_docstring_without_the_entries_is_refused(monkeypatch):
    monkeypatch.setattr(algorithms.fedavg, "__doc__", "A rule.\n\nTravels: the model.\nDepartures: none.")
    with pytest.raises(ValueError, match="fedavg's docstring needs"):
        catalogue.read("fedavg")


def test_the_generated_pages_are_current():
    assert [path.name for path, text in catalogue.pages().items() if path.read_text() != text] == [], "Run `make docs`."


def test_no_page_is_left_of_a_family_that_is_gone():
    assert {path.stem for path in (ROOT / "docs/methods").glob("*.md")} == catalogue.families().keys()
