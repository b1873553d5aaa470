"""Each member's record, and metrics that are arrays."""

import json
import shutil
import stat

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from commands import assert_same_run

import fedjax_lib as fj
from fedjax_lib.experiment.stored.json_files import scalars

SIZES = {"007": 8, "Zoë": 12, "=B\n2": 16}
SMALL = {"model.name": "linear", "execution.devices": 1, "output.report": False, "output.members": True}
pytestmark = [pytest.mark.xdist_group("member_records"), pytest.mark.filterwarnings("ignore:.*changed nothing")]


def with_powers(task, learning_rate=0.1):
    base = fj.averaging(task, learning_rate)

    def reply(local, client):
        reply, memory = base.reply(local, client)
        return reply.with_metrics(powers=client.size ** jnp.arange(3), member_grid=jnp.ones((2, 2))), memory

    return base.extend(metrics={"powers": (3,), "member_grid": (2, 2)}, reply=reply).build("powers")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "visits.csv"
    sites = np.repeat(list(SIZES), [size * 5 // 4 for size in SIZES.values()])
    x = np.random.default_rng(0).normal(size=len(sites))
    pd.DataFrame({"site": sites, "x": x, "y": np.where(x > 0, "up", "down")}).to_csv(path, index=False)
    data = {"data.path": path, "data.label": "y", "data.client": "site", "data.verbatim": "site"}
    return SMALL | data | {"algorithm.name": with_powers, "cohort.size": 2, "cohort.dropouts": 0.3, "rounds": 6}


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    shown = []
    keys = {"checkpoint.every": 3, "output.report": True, "output.tensorboard": True}
    out = tmp_path_factory.mktemp("whole")
    return fj.run(settings, keys, out=out, quiet=True, callbacks=[lambda at: shown.extend(at.members)]), shown


@pytest.fixture
def killed(whole, tmp_path):
    """As a kill in round 6 leaves it."""
    path = shutil.copytree(whole[0].path, tmp_path / "run")
    shutil.rmtree(path / "checkpoints" / "6")
    (path / "summary.json").unlink()
    (path / "members.jsonl").write_bytes((path / "members.jsonl").read_bytes()[:-20])
    return path


def test_records_have_the_clients_names_and_add_up_to_their_round(whole):
    run, shown = whole
    members = run.members
    assert members["round"].tolist() == sorted([*range(1, 7)] * 2) == [record["round"] for record in shown]
    assert members["client"].tolist() == [record["client"] for record in shown]
    assert members.groupby("round")["replied"].sum().tolist() == run.metrics["replies"].tolist() != [2] * 6
    assert (members["train_loss"].isna() == ~members["replied"]).all()
    sizes = dict(zip(run.clients["names"], run.clients["examples"], strict=True))
    assert sizes.keys() == SIZES.keys()
    for round_, replies in members[members["replied"]].groupby("round"):
        own = replies["client"].map(sizes).to_numpy()
        assert replies["powers"].tolist() == (own[:, None] ** np.arange(3)).tolist()
        np.testing.assert_allclose(run.rows[round_ - 1]["powers"], np.average([*replies["powers"]], 0, own), 1e-5)
    assert [name for name in run.metrics if name.startswith("member_")] == ["member_grid"]


def test_an_arrays_entries_are_drawn_and_tracked(whole):
    run, _ = whole
    (events,) = (run.path / "tensorboard").iterdir()
    assert b"powers_2" in events.read_bytes()
    assert b"update_norm" not in events.read_bytes()
    assert list(run.path.glob("figures/*powers*.png"))
    assert scalars({"a": [[1, 2]], "a_0_1": 5, "long": [0] * 101}) == {"a_0_0": 1, "a_0_1": 5}


@pytest.mark.parametrize("edited", [bytes, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n")])
def test_a_killed_run_resumes_to_the_same_file(whole, killed, edited):
    file = killed / "members.jsonl"
    file.write_bytes(edited(file.read_bytes()))
    assert len(fj.load(killed).members) == 11
    fj.resume(killed, "output.report=false", quiet=True)
    assert file.read_bytes() == (whole[0].path / "members.jsonl").read_bytes()
    assert_same_run(killed, whole[0].path)


def test_a_lost_record_is_refused_unless_none_are_wanted(killed):
    file = killed / "members.jsonl"
    file.write_bytes(rest := file.read_bytes().partition(b"\n")[2])
    with pytest.raises(fj.UsageError, match=r"members\.jsonl was edited after round 3"):
        fj.resume(killed, quiet=True)
    assert file.read_bytes() == rest
    run = fj.resume(killed, "output.members=false", "output.report=false", quiet=True)
    assert run.members["round"].tolist() == [1, 2, 2, 3, 3]


def test_a_comparison_takes_arrays_and_keeps_no_records_unasked(settings, tmp_path):
    keys = {key: value for key, value in settings.items() if key not in ("algorithm.name", "output.members")}
    study = fj.compare([with_powers], keys, "rounds=2", seeds=2, out=tmp_path, quiet=True)
    assert study.metrics["powers"].map(len).tolist() == [3] * 4
    assert study.table["seeds"].tolist() == [2]
    with pytest.raises(fj.UsageError, match=r"output\.members=true"):
        next(iter(study.runs.values()))[0].members  # noqa: B018


def test_a_private_runs_records_are_its_owners_and_have_no_empty_places(tmp_path):
    keys = {"privacy.name": "central", "privacy.noise_multiplier": 1.0, "partition.clients": 8, "cohort.size": 3}
    run = fj.run(SMALL, keys, "rounds=4", out=tmp_path, quiet=True)
    file = run.path / "members.jsonl"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    records = list(map(json.loads, file.read_text().splitlines()))
    assert len(records) == run.metrics["replies"].sum()
    assert {record["client"] for record in records} <= set("01234567")
