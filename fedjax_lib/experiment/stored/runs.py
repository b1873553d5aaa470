"""The figures that a run left in its folder. This module must not import JAX."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fedjax_lib.experiment.config.request import Tables, read_toml
from fedjax_lib.experiment.stored.folder import PathLike, RunFolder, local_path
from fedjax_lib.experiment.stored.json_files import Row, read_json
from fedjax_lib.experiment.stored.members import read_members
from fedjax_lib.experiment.stored.scores import defined, main_score_among

if TYPE_CHECKING:
    import pandas


class StoredRun:
    """The config and the figures of a run folder. Each file is read when it is first asked for."""

    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path).absolute()
        self._folder = RunFolder(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @cached_property
    def config(self) -> Tables:
        """config.toml, as nested dicts."""
        return read_toml(self._folder.config)

    @cached_property
    def rows(self) -> list[Row]:
        """metrics.jsonl: a dict a round, with scores in the rounds that were evaluated."""
        return self._folder.read_metrics()

    @cached_property
    def metrics(self) -> "pandas.DataFrame":
        """The rows as a data frame."""
        import pandas

        return pandas.DataFrame(self.rows)

    @cached_property
    def members(self) -> "pandas.DataFrame":
        """members.jsonl, which `output.members` asks for: a row for each "round" and each "client" that it drew."""
        import pandas

        records = read_members(self._folder)
        return pandas.DataFrame(records, columns=None if records else ["round", "client", "replied", "steps"])

    @cached_property
    def summary(self) -> Row:
        """summary.json. For a run that has not ended, only its "status" and "rounds"."""
        return self._folder.read_summary() or {"status": "interrupted", "rounds": len(self.rows)}

    @cached_property
    def clock(self) -> list[Row]:
        """The wall-clock "seconds" of training up to each evaluated "round"."""
        return self._folder.read_clock()

    @cached_property
    def clients(self) -> Row:
        """clients.json: the clients' sizes, labels and final scores."""
        return read_json(self._folder.clients)

    @property
    def main_metric(self) -> str | None:
        """The metric that leads, where that is not the accuracy or the return."""
        return self.config.get("metrics", {}).get("main")

    @property
    def label(self) -> str:
        """The method and the data, in a few words."""
        data = self.config["data"]
        return f"{self.config['algorithm']['name']} on {Path(data.get('path', '')).name or data['name']}"


def main_score(runs: Sequence[StoredRun]) -> str:
    """The score by which runs are ranked: the global model's, unless some run's clients have models of their own."""
    known = list(map(_scores_of, runs))
    scored = [names for names in known if main_score_among(names, personalised=False) != "train_loss"]
    personalised = any(run.summary.get("personalised") for run in runs)
    shared = set.intersection(*scored or [set()])
    mains = [run.main_metric for run in runs]
    if len(set(mains)) > 1:  # The first that all the runs were scored by.
        mains = [main for main in mains if main and shared & {f"global_{main}", f"personal_{main}_mean"}]
    return main_score_among(shared, personalised, next(iter(mains), None))


def _scores_of(run: StoredRun) -> set[str]:
    """Those that are defined on each split that has them."""
    splits = [run.summary.get("test", {}), run.summary.get("validation", {}), *run.rows[-1:]]
    undefined = {name for scores in splits for name in scores.keys() - defined(scores)}
    return {name for scores in splits for name in scores} - undefined
