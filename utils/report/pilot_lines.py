"""Accuracies in the line shapes of PILOT and of the paper's code, so that people's greps work on run.log."""

from statistics import mean
from typing import Any

from hcsoinn.utils.report.log import log
from hcsoinn.utils.report.metrics import History


def _pilot_name(head: str) -> str:
    return "CNN" if head in ("FC", "KAC") else head


def log_task(histories: dict[str, History], tasks: list[range]) -> None:
    if "NME" not in histories:
        log.debug("No NME accuracy.")
    for head, history in histories.items():
        name = _pilot_name(head)
        by_task = history.by_task[-1]
        groups = {f"{task.start:02}-{task.stop - 1:02}": value for task, value in zip(tasks, by_task, strict=True)}
        grouped = {"total": history.top1[-1], **groups, "old": history.old, "new": by_task[-1]}
        log.debug(f"{name}: {grouped}")
        log.debug(f"{name} top1 curve: {history.top1}")
        log.debug(f"{name} top5 curve: {history.top5}")
        log.debug(f"Average Accuracy ({name}): {history.average}")


def log_end(heads: dict[str, Any], print_forget: bool) -> None:
    """`heads` is that entry of results.json."""
    if "clusters" in (topology := heads.get("HC-SOINN", {})):
        for label, (clusters, nodes) in enumerate(zip(topology["clusters"], topology["nodes"], strict=True)):
            counts = f"hierarchical_clusters={clusters} -> soinn_refined={nodes} (reduction: {clusters - nodes})"
            log.debug(f"[HC-SOINN] class {label}: {counts}")
        log.debug(f"[HC-SOINN Node Summary] avg_nodes_per_class (over all classes): {mean(topology['nodes']):.4f}")
    if print_forget:
        for head, result in heads.items():
            log.info(f"Accuracy Matrix ({_pilot_name(head)}):\n" + "\n".join(map(str, result["matrix"])))
            log.info(f"Forgetting ({_pilot_name(head)}): {result['forgetting']}")
