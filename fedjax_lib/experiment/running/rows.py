"""From the columns of a history to the rows that a run keeps: one a round, and one a member."""

import numpy as np

from fedjax_lib.core.simulation.program import History
from fedjax_lib.experiment.building.assemble import Experiment
from fedjax_lib.experiment.stored.json_files import Row

_MEMBER = "member_"


def rows_and_members(history: History, experiment: Experiment) -> tuple[list[Row], list[Row]]:
    """The rounds' metrics, and the members' records if the history has any."""
    algorithms = [stage.algorithm for stage in experiment.algorithm.stages] or [experiment.algorithm]
    declared = {name for each in algorithms if each.method for name in each.method.metrics}
    by_place = {
        name: column
        for name, column in history.items()
        if name.startswith(_MEMBER) and column.ndim > 1 and name not in declared
    }
    rounds = _rows({name: column for name, column in history.items() if name not in by_place})
    members = _members(history["round"], by_place, experiment) if by_place else []
    return list(map(_round_row, rounds)), members


def _round_row(metrics: Row) -> Row:
    """The round first. Without a reply there was no training loss, though the state holds a zero."""
    empty = metrics["replies"] == 0
    return {"round": metrics["round"]} | {
        name: None if empty and name.endswith("train_loss") else value for name, value in metrics.items()
    }


def _members(rounds: np.ndarray, by_place: History, experiment: Experiment) -> list[Row]:
    ids = by_place["member_ids"]
    taken = np.nonzero(ids >= 0)
    names = experiment.data.about.clients
    clients = [names[index] if names else str(index) for index in ids[taken].tolist()]
    columns = {"round": rounds[taken[0]], "client": np.array(clients, object)}
    for name in dict.fromkeys(["member_replied", "member_steps", *sorted(by_place.keys() - {"member_ids"})]):
        short = name.removeprefix(_MEMBER)
        columns[name if short in columns else short] = by_place[name][taken]
    return _rows(columns)


def _rows(columns: History) -> list[Row]:
    lists = (column.tolist() for column in columns.values())
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]
