"""A method's own files are wound back to a checkpoint by their lines, whatever an editor added."""

from types import SimpleNamespace

import pytest

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.running.journals import Journals
from fedjax_lib.experiment.stored.checkpoints import Snapshot
from fedjax_lib.experiment.stored.folder import RunFolder

CHAIN = SimpleNamespace(journals=lambda _: {"chain.txt": lambda state, last: f"{last or ''}{state.round}"})


def play(path, first, last, digests):
    journals = Journals(RunFolder(path), CHAIN, Snapshot(SimpleNamespace(round=first), digests))
    journals.rewind()
    for round_ in range(first + 1, last + 1):
        journals.append(SimpleNamespace(round=round_), durable=False)
    return journals.digests


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize(
    "saved", [b"0\n01\n012\n0123\n0123", b"0\n\n01\n \n012\n", b"\xef\xbb\xbf0\r\n01\r\n012\r\n0123"]
)
def test_a_journal_goes_on_from_its_checkpoint(tmp_path, saved, is_first_release):
    digests = play(tmp_path, 0, 2, {})
    (tmp_path / "chain.txt").write_bytes(saved)
    play(tmp_path, 2, 3, {} if is_first_release else digests)
    assert (tmp_path / "chain.txt").read_bytes() == b"0\n01\n012\n0123\n"


@pytest.mark.parametrize(
    ("saved", "message"), [(b"0\n# checked\n01\n012\n", "was edited"), (b"0\n01\n01", "has 2 lines, and needs 3")]
)
def test_an_edited_journal_is_refused_and_left_as_it_is(tmp_path, saved, message):
    digests = play(tmp_path, 0, 2, {})
    (tmp_path / "chain.txt").write_bytes(saved)
    with pytest.raises(UsageError, match=message):
        play(tmp_path, 2, 3, digests)
    assert (tmp_path / "chain.txt").read_bytes() == saved
