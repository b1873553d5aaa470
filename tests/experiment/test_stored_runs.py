"""Run folders that were cut, edited or cleared out: they give the right result or a refusal, and lose nothing."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from commands import assert_same_run, cli, rows_of, summary_of

import fedjax_lib as fj
from fedjax_lib.experiment.stored.folder import RunFolder

pytestmark = pytest.mark.xdist_group("stored_runs")
QUIET = "execution.devices=1", "output.report=false"
LAB = """
from flax import linen as nn

from fedjax_lib import datasets

SCALE = 1.0


class Line(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(SCALE * x)


def visits(path: str, decimal: str = ","):
    return datasets.from_path(path, label="outcome", client="site", decimal=decimal)
"""
PRIVATE_DATA = """
import numpy as np

from fedjax_lib import datasets


def sites():
    rng, names = np.random.default_rng(0), ("Aldbourne", "Bexhill", "Cromarty")
    examples = {"x": rng.normal(size=(150, 1)).astype("float32"), "y": rng.integers(2, size=150, dtype="int32")}
    return datasets.Source(examples, None, 2, np.arange(150) % 3, client_names=names, notes=("Bexhill is odd.",))
"""


def visits():
    """Three sites, named 1, 2 and 3. The second sends home those whom the others keep."""
    dose = np.random.default_rng(0).integers(1000, 9000, 150)
    table = pd.DataFrame({"dose": dose / 1000, "site": np.resize([1, 2, 3], 150)})
    return table.assign(outcome=np.where((table["dose"] > 5) == (table["site"] != 2), "stay", "home"))


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def refusal(path, *changes):
    """Why `resume` refuses, which must change nothing."""
    before = contents(path)
    message = cli("resume", path, *changes, status=2).stderr
    assert contents(path) == before
    return message


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Six rounds of a user's own model and data, with checkpoints of rounds 3 and 6."""
    lab = tmp_path_factory.mktemp("lab")
    (lab / "stored_lab.py").write_text(LAB)
    (lab / "stored_data.py").write_text(LAB)
    visits().to_csv(lab / "visits.csv", index=False, decimal=",", float_format="%.3f")
    own = "model.name=stored_lab:Line", "data.name=stored_data:visits", f"data.path={lab / 'visits.csv'}"
    settings = "algorithm.name=ditto", "algorithm.lam=0.01", "algorithm.learning_rate=0.5", "checkpoint.every=3"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(lab)
        cli("run", *own, *settings, *QUIET, "rounds=6", "--out", "run")
    return lab / "run"


@pytest.fixture
def run(whole, tmp_path, monkeypatch):
    """A copy of that run and of its code, as a new process finds them."""
    monkeypatch.chdir(shutil.copytree(whole.parent, tmp_path / "lab"))
    for name in ("stored_lab", "stored_data"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return tmp_path / "lab" / "run"


def largest_file(checkpoint):
    return max((file for file in checkpoint.rglob("d/*")), key=lambda file: file.stat().st_size)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # The reads that orbax cuts short.
def test_a_resume_passes_over_what_an_editor_adds_and_over_a_cut_array(whole, run):
    for name in ("metrics.jsonl", "clock.jsonl"):
        lines = (run / name).read_text().splitlines()
        (run / name).write_text("\r\n".join([lines[0], "", " \t", *lines[1:], lines[-1], ""]), "utf-8-sig", newline="")
    assert (fj.load(run).rows, fj.load(run).clock) == (rows_of(whole), fj.load(whole).clock)
    for file in (run / "checkpoints" / "6").rglob("d/*"):  # So small a model has copies of its arrays in several.
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    (run / "checkpoints" / "6" / "sha256.json").unlink()  # So that orbax meets the damage itself.
    edit(run / "config.toml", "lam = 0.01", "lam = 1e-2  # The same.")
    edit(run.parent / "stored_lab.py", "SCALE = 1.0", "SCALE = 1.0  # Unchanged.\nOTHER = 2")

    assert "from round 3" in cli("resume", run).stderr
    assert_same_run(run, whole)
    assert sorted(each.name for each in (run / "checkpoints").iterdir()) == ["3", "6", "6.damaged-0"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("# checked", "line 2 is not"),
        ('{"round": 2, "train_lo', "line 2 is not"),
        ("\0" * 40, "line 2 is not"),
        ("[1, 2]", "line 2 is not"),
        ('{"round": "2"}', "line 2 is not"),
        ('{"round": 2, "train_loss": [[0.5]]}', "line 2 is not"),
        pytest.param("[" * 100_000, "line 2 is not", id="nested"),
        ('{"round": 1}', "line 2 has other figures for round 1"),
        ('{"round": 4000000000000}', "lacks round 2"),
        ("", "lacks round 2"),
    ],
)
def test_a_line_that_is_no_row_is_named(run, line, message):
    first, _, *rest = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text("\n".join([first, line, *rest]))
    with pytest.raises(fj.UsageError, match=message):
        _ = fj.load(run).rows


def test_only_lines_after_the_checkpoint_may_be_garbage(whole, run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text("\n".join([*lines[:3], "\0" * 99, *lines[4:]]))
    assert RunFolder(run).read_metrics(3) == rows_of(whole)[:3]
    assert "line 4 is not a round's figures" in refusal(run, "rounds=9")


def test_an_ended_run_never_starts_again_over_its_results(run):
    file = largest_file(run / "checkpoints" / "6")
    content = file.read_bytes()
    file.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    with pytest.raises(fj.UsageError, match="is damaged"):
        fj.load(run).model("1")
    shutil.rmtree(run / "checkpoints" / "3")
    assert "none of its checkpoints can be read" in refusal(run)
    shutil.rmtree(run / "checkpoints")
    assert "ended after 6 rounds and it has no checkpoint" in refusal(run, "rounds=9")


def test_a_clients_model_never_comes_from_an_earlier_round(run):
    shutil.rmtree(run / "checkpoints" / "6")
    with pytest.raises(fj.UsageError, match="checkpoint of round 6"):
        fj.load(run).model("1")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("run/config.toml", "lam = 0.01", "lam = 0.5", "algorithm.lam is 0.5, and the run was trained with it 0.01"),
        ("stored_lab.py", "SCALE = 1.0", "SCALE = -1.0", "stored_lab:SCALE has changed"),
    ],
)
def test_an_edit_is_noticed_by_resume_and_predict(run, file, old, new, message):
    edit(run.parent / file, old, new)
    with pytest.raises(fj.UsageError, match=message):
        fj.load(run).predict({"dose": 2})
    assert "stored_lab" not in sys.modules
    assert message in refusal(run, "rounds=9")


def test_an_edit_is_noticed_before_the_first_checkpoint_too(run):
    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    edit(run / "config.toml", "lam = 0.01", "lam = 0.5")
    assert "config.toml was edited" in refusal(run)


def test_other_data_is_noticed_wherever_it_is_read(whole, run):
    edit(run / "config.toml", str(whole.parent), str(run.parent))
    edit(run.parent / "visits.csv", ",3,stay", ",3,home")
    assert "other data" in refusal(run, "rounds=9")
    with pytest.raises(fj.UsageError, match="other data"):
        fj.load(run).predict({"dose": 2}, client=1)


def test_code_is_imported_only_where_it_is_needed(run):
    loaded = fj.load(run)
    assert list(loaded.encoding.columns()) == ["dose"]
    assert loaded.inputs({"dose": 2}).shape == loaded.model()["params"]["Dense_0"]["kernel"].T[:1].shape == (1, 1)
    assert "stored_lab" not in sys.modules
    assert loaded.predict({"dose": 2}).shape == (1,)
    assert ("stored_lab" in sys.modules, "stored_data" in sys.modules) == (True, False)


@pytest.mark.parametrize("is_first_release", [False, True])
def test_new_rows_are_read_with_the_runs_decimal_mark(run, is_first_release):
    if is_first_release:
        edit(run / "encoding.json", ',\n  "decimal": ","', "")
        (run / "model.json").write_text(changed(encoding_sha256=None)((run / "model.json").read_text()))
    else:
        edit(run / "config.toml", 'decimal = ","', "")  # As if the user's factory had it written in.
    loaded = fj.load(run)
    expected = loaded.inputs({"dose": [2.125, 7500]})
    for spelt in (["2,125", "7.500"], ["2.125", "7500.0"]):
        np.testing.assert_array_equal(loaded.inputs({"dose": spelt}), expected)
    np.testing.assert_array_equal(loaded.encoding.transform({"dose": ["7.500"]}), expected[1:])
    np.testing.assert_array_equal(loaded.inputs({"dose": ["2.125"]}, decimal="."), expected[:1])


def test_a_number_is_a_name_where_clients_are_named_by_numbers(run):
    loaded = fj.load(run)
    rows = {"dose": [2, 8]}
    assert [loaded.predict(rows, site).tolist() for site in (2, np.int64(3))] == [["stay", "home"], ["home", "stay"]]
    for client, message in ((0, "Choose from: 1, 2, 3"), (1.5, "name or number"), (True, "name or number")):
        with pytest.raises(fj.UsageError, match=message):
            loaded.model(client)


def changed(**entries):
    return lambda text: json.dumps(json.loads(text) | entries)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("summary.json", lambda _: "[" * 10**6, "nested more than"),
        ("summary.json", lambda _: '{"a":' * 500 + "1" + "}" * 500, "nested more than"),
        ("summary.json", lambda _: "[]", "no JSON object"),
        ("summary.json", changed(rounds="6"), "'rounds' is missing or"),
        ("summary.json", changed(test={"global_loss": 10**400}), "'test' is missing or"),
        ("model.json", changed(fields={"x": [[10**9, 10**9], "float32"]}), "cannot have the shape"),
        ("model.json", changed(fields={"x": [[1], "object"]}), "'fields' is missing or"),
        ("model.json", changed(stage=3), "has no stage 3"),
        ("model.json", changed(format=99), "Upgrade"),
        ("origin.json", changed(code=None), "lacks the run's settings or code"),
        ("encoding.json", changed(target={}), "was edited"),
        ("encoding.json", lambda _: "{}", "is missing"),
        ("model.msgpack", lambda _: "cut", "is damaged"),
    ],
)
def test_an_absurd_file_is_refused_by_name(run, name, spoil, message):
    (run / name).write_text(spoil((run / name).read_text(errors="replace")))
    with pytest.raises(fj.UsageError, match=f"{name}.*{message}"):
        fj.load(run).predict({"dose": 2})


@pytest.mark.parametrize(
    ("value", "dtype", "vocabulary", "message"),
    [(np.nan, "float32", None, "finite"), (300, "uint8", None, "fit uint8"), (9, "int32", 9, "from 0 to 8")],
)
def test_inputs_that_would_change_their_value_are_refused(run, value, dtype, vocabulary, message):
    (run / "encoding.json").unlink()
    spoil = changed(fields={"x": [[1], dtype], "y": [[], "int32"]}, vocabulary=vocabulary, encoding_sha256=None)
    (run / "model.json").write_text(spoil((run / "model.json").read_text()))
    assert fj.load(run).inputs([[8]]).tolist() == [[8]]
    with pytest.raises(fj.UsageError, match=f"{message}.*row 1 has"):
        fj.load(run).inputs([[8], [value]])


@pytest.mark.slow
def test_a_private_run_says_nothing_of_single_clients_and_too_much_noise_is_a_divergence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private_data.py").write_text(PRIVATE_DATA)
    noisy = "privacy.name=local", "privacy.noise_multiplier=1e4", "privacy.clip=1", "rounds=2"
    settings = "data.name=private_data:sites", "model.name=linear", QUIET[0]
    with pytest.warns(UserWarning, match="diverged.*Lower clip"):
        assert fj.run(*settings, *noisy, "output.report=false", quiet=True).summary["status"] == "diverged"
    run = fj.run(*settings, "privacy.name=local", "rounds=2", out="run", quiet=True)
    assert run.clients.keys() <= {"labels"}
    assert (run.path / "report.html").is_file()
    assert not any(b"Bexhill" in content for content in contents(run.path).values())
    assert (run.path / "checkpoints").stat().st_mode & 0o077 == 0
    np.testing.assert_array_equal(run.predict([[-3], [3]], "Bexhill"), run.predict([[-3], [3]]))


OVERFITTING = [
    "model.name=linear", "partition.clients=4", "partition.validation=0.2", "shift.label_noise=0.5", "cohort.size=1",
    "algorithm.learning_rate=0.5", "stopping.patience=4", "stopping.score=global_loss", "checkpoint.keep=1", *QUIET,
]  # fmt: skip


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    path = tmp_path_factory.mktemp("stopped")
    models = {}

    def remember(progress):
        models[progress.round] = progress.state.params

    return fj.run(*OVERFITTING, out=path, callbacks=[remember], quiet=True), models


def test_a_run_that_stops_early_keeps_its_best_model(stopped):
    run, models = stopped
    best = run.metrics.set_index("round")["global_loss"].idxmin()
    assert (run.summary["status"], run.summary["best_round"], run.summary["rounds"]) == ("stopped", best, best + 4)
    assert run.summary["validation"]["global_loss"] == run.rows[best - 1]["global_loss"]
    for model in (run.model(), run.model(0)):
        np.testing.assert_array_equal(model["params"]["head"]["kernel"], models[best]["head"]["kernel"])
    assert sorted(int(each.name) for each in (run.path / "checkpoints").iterdir()) == [best, best + 4]


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["replicated", "host"])
def test_the_best_model_outlasts_a_resume(stopped, tmp_path, storage):
    expected = stopped[0].summary
    best = expected["best_round"]
    settings = [*OVERFITTING, f"execution.storage={storage}", "checkpoint.every=1"]
    output = cli("run", *settings, f"rounds={best + 2}", "--out", tmp_path).stdout
    assert f"Finished {best + 2} rounds, and kept the model of round {best}" in output
    cli("resume", tmp_path, "rounds=100")
    assert summary_of(tmp_path)["validation"] == pytest.approx(expected["validation"], abs=1e-5)

    shutil.rmtree(tmp_path / "checkpoints" / str(best))
    assert f"checkpoint of round {best}" in refusal(tmp_path)
    cli("resume", tmp_path, "stopping.patience=none", f"rounds={best + 5}")
    assert "best_round" not in summary_of(tmp_path)
