"""Methods that put clients into clusters, and the functions that find those and say how good they are."""

from fedjax_lib.algorithms.clustering._common.recovery import assignments, matched_accuracy
from fedjax_lib.algorithms.clustering.kfed.kmeans import Centres, choose_anchors, local_centres, nearest
from fedjax_lib.algorithms.clustering.kfed.one_shot import OneShot, label_late_device, one_shot_clustering

__all__ = [
    "Centres",
    "OneShot",
    "assignments",
    "choose_anchors",
    "label_late_device",
    "local_centres",
    "matched_accuracy",
    "nearest",
    "one_shot_clustering",
]
