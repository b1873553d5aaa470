"""The goals on an H100, and the verdict of `gpu.py`'s results on them. What was not timed meets no goal."""

SECONDS_ONCE_COMPILED = 10
SECONDS_IN_ALL = 30
OVER_THE_LOOP = 10
OVER_THE_BEST_PEER = 2


def verdict(results, peers):
    """A line for each goal. `peers` has, for each workload, the names of the jobs that time PyTorch."""
    published = results.get("cifar/published run", {})
    for goal, figure, limit in [
        ("once compiled", "seconds_once_compiled", SECONDS_ONCE_COMPILED),
        ("in all", "seconds_in_all", SECONDS_IN_ALL),
    ]:
        goal = f"the published run in under {limit} s {goal}"
        if figure in published:
            yield _line(published[figure] < limit and published["passed"], goal, f"{published[figure]:.1f} s")
        else:
            yield _line(None, goal, "not timed")
    yield _lead(results, "cifar", ["cifar/torch loop"], OVER_THE_LOOP, f"{OVER_THE_LOOP}x the eager loop")
    yield _lead(results, "cifar", peers["cifar"], OVER_THE_BEST_PEER, f"{OVER_THE_BEST_PEER}x the best peer")
    for workload, jobs in peers.items():
        yield _lead(results, workload, jobs, 1, "ahead of the best peer")
    for workload in peers:
        default, free = (_seconds(results, f"{workload}/{job}") for job in ("fedjax_lib", "not deterministic"))
        if default and free:
            yield f"{'':8}{workload}: a deterministic round takes {default / free:.2f} times as long"


def _lead(results, workload, peers, factor, goal):
    """A lead over only some peers settles nothing, but a loss to one does."""
    goal = f"{workload}: {goal}"
    ours = _seconds(results, f"{workload}/fedjax_lib")
    timed = {job: seconds for job in peers if (seconds := _seconds(results, job))}
    if not (ours and timed):
        return _line(None, goal, "not timed")
    best = min(timed, key=timed.get)
    missing = [_contender(job) for job in peers if job not in timed]
    detail = f"{timed[best] / ours:.2f}x {_contender(best)}"
    met = timed[best] / ours > factor
    if missing:
        return _line(None if met else False, goal, f"{detail}; not timed: {'; '.join(missing)}")
    return _line(met, goal, detail)


def _seconds(results, job):
    return results.get(job, {}).get("seconds_a_round")


def _contender(job):
    return job.partition("/")[2]


def _line(met, goal, detail):
    word = {True: "met", False: "MISSED", None: "open"}[met]
    return f"{word:8}{goal} ({detail})"
