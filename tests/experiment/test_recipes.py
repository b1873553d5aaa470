import tomllib

import pytest
from commands import cli, rows_of, summary_of
from tiers import exhaustive_unless_straining

import fedjax_lib as fj
from fedjax_lib import algorithms, environments
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request, recipes
from fedjax_lib.experiment.config.validation import validate

DATA_OF = {name: tomllib.loads(recipes()[name])["data"]["name"] for name in algorithms.__all__}
FOLDERS = {"har": ["hapt"], **{name: [] for name in environments.SOURCES}}


def assert_it_reports(folder, drawn):
    assert fj.report(folder).is_file()
    assert len([chart for chart in drawn if getattr(chart, "lines", None)]) > 1


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_is_valid(recipe):
    assert validate(Request.parse([recipe])).rounds == tomllib.loads(recipes()[recipe]).get("rounds", 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=exhaustive_unless_straining(name)) for name, data in DATA_OF.items() if data == "digits"],
)
def test_a_methods_recipe_on_digits_learns(name, tmp_path, drawn):
    cli("run", name, "execution.devices=1", "evaluation.every=10000", "--out", tmp_path)
    summary = summary_of(tmp_path)
    assert summary["accuracy"] > 0.8
    assert (summary["accuracy_of"] == "global") == ("global_accuracy" in summary["test"])
    assert_it_reports(tmp_path, drawn)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.real_data(*FOLDERS.get(data, [data])), *exhaustive_unless_straining(name)]
        )
        for name, data in DATA_OF.items()
        if data != "digits"
    ],
)
def test_a_costlier_recipe_starts_to_learn(name, tmp_path, drawn):
    cli("run", name, "rounds=2", "evaluation.every=1", "execution.devices=1", "--out", tmp_path)
    first, second = rows_of(tmp_path)
    worst = "global_worst_group_recall"  # A minimax method's loss rises as weight moves to the worst group.
    assert second["train_loss"] < first["train_loss"] or second.get(worst, 0) > first.get(worst, 0)
    assert_it_reports(tmp_path, drawn)


def test_position_aware_neurons_join_any_method_from_the_config():
    settings = [], ["pans.encoding=multiplicative"], ["algorithm.name=pans"]
    plain, part, method = (assemble(validate(Request.parse(each))) for each in settings)
    model = plain.algorithm.global_model(plain.init())
    batch = plain.data.sample()
    plain, part, method = (each.algorithm.task.predict(model, batch).tolist() for each in (plain, part, method))
    assert plain != part == method


@pytest.mark.slow
def test_scaffold_learns_compressed_and_under_attack(tmp_path):
    cli("run", "scaffold_robust", "execution.devices=1", "evaluation.every=10000", "--out", tmp_path)
    assert summary_of(tmp_path)["accuracy"] > 0.8


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.real_data("hapt")
def test_fedhealth_ends_alike_with_and_without_encryption(tmp_path):
    brief = "rounds=3", "algorithm.pretraining_rounds=1", "algorithm.federated_rounds=1", "execution.devices=1"
    for name in ("paillier", "none"):
        cli("run", "fedhealth_encrypted", f"secure.name={name}", *brief, "--out", tmp_path / name)
    encrypted = summary_of(tmp_path / "paillier")
    plain = summary_of(tmp_path / "none")
    assert encrypted["test"]["global_loss"] == pytest.approx(plain["test"]["global_loss"], 1e-3)
    assert encrypted["bytes_up"] > plain["bytes_up"] > 0
