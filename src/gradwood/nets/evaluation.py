"""Totalling the losses and metrics of validation batches."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwood import loop
from gradwood.loop.pytorch.nests import copied_to_cpu
from gradwood.nets.data.batch import Batch, MappingBatch
from gradwood.nets.data.joining import count_of
from gradwood.nets.scoring import NetMetric, StreamingMetric, scores_of
from gradwood.runtime.workers import current

Metrics = Mapping[str, NetMetric | StreamingMetric]


class Totals:
    """Only metrics that are functions make it keep any outputs."""

    def __init__(self, metrics: Metrics, device: torch.device, shifts: Callable[[], bool]) -> None:
        self._joining = {name: it for name, it in metrics.items() if isinstance(it, NetMetric)}
        self._streaming = [it for it in metrics.values() if isinstance(it, StreamingMetric)]
        self._shifts = shifts
        self._kept: list[tuple[Any, Any, int | None]] = []
        self._sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for metric in self._streaming:
            metric.start(device)

    def add(self, batch: Batch, outputs: Any, losses: Mapping[str, float]) -> None:
        for name, value in losses.items():
            self._sums[name][0] += value * batch.size
            self._sums[name][1] += batch.size
        if not (self._joining or self._streaming):
            return
        outputs, targets = self._compared(batch, outputs)
        for metric in self._streaming:
            metric.metric.update(outputs, targets)
        if self._joining:
            count = count_of(outputs, targets, batch.inputs)
            self._kept.append((copied_to_cpu(outputs), copied_to_cpu(targets), count))

    def _compared(self, batch: Batch, outputs: Any) -> tuple[Any, Any]:
        """A mapping's labels are compared with the logits that predict them."""
        get = (
            outputs.get if isinstance(outputs, Mapping) else lambda key: getattr(outputs, key, None)
        )
        if not isinstance(batch, MappingBatch) or (logits := get("logits")) is None:
            return outputs, batch.targets
        if getattr(batch.targets, "ndim", 0) == 2 and self._shifts():
            return logits[:, :-1], batch.targets[:, 1:]
        return logits, batch.targets

    def result(self) -> loop.Evaluation | None:
        """Every worker calls this, and gets the same. None if there were no examples."""
        workers = current()
        gathered = workers.gather(dict(self._sums))
        means = {}
        for name in dict.fromkeys(name for sums in gathered for name in sums):
            total, size = map(sum, zip(*(s[name] for s in gathered if name in s), strict=True))
            means[f"val_{name}"] = total / size
        if not means:
            return None
        loss, scores = means.pop("val_loss"), scores_of(self._kept, self._joining)
        for metric in self._streaming:
            scores |= workers.gather(metric.finish())[0]
        return loop.Evaluation(loss, means | scores)
