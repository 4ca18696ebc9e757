"""The Trainer."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwood import loop
from gradwood.loop.files.checkpoint_names import checkpoint_at
from gradwood.loop.files.state_file import read_state
from gradwood.nets.config import TrainConfig
from gradwood.nets.data.batch import (
    Batch,
    as_batch,
    copied_to_cpu,
    inputs_of,
    is_batch_source,
    iterable_of,
    to_device,
)
from gradwood.nets.data.batch_source import BatchSource, ExhaustionCheck
from gradwood.nets.data.joining import count_of, joined
from gradwood.nets.distributed.replicas import Replicas, sum_over_workers
from gradwood.nets.scoring import NetMetric, built_in, direction_of, scores_of
from gradwood.nets.state import modules, randomness
from gradwood.nets.state.owners import modules_referenced_by
from gradwood.nets.state.parameter_list import ParameterList, Replacements
from gradwood.nets.state.weights import Weights, is_checkpoint
from gradwood.nets.step import nonfinite_report
from gradwood.nets.step.updater import Updater
from gradwood.nets.trainable import NetTrainable
from gradwood.runtime.distributed.cluster import distributed
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.workers import current

BatchFn = Callable[[], Iterable[Any]]
ForwardFn = Callable[[Any], Any]


class Trainer:
    """Trains a module, a list of tensors, or a mapping of names to tensors.

    `optimizer` is `gradwood.optim.SGD` or any of `torch.optim`. Under torchrun, every worker
    makes the same calls of `train`, `train_step` and `evaluate`, each with its own batches.
    """

    def __init__(self, params: Any, optimizer: Any, config: TrainConfig | None = None) -> None:
        if not isinstance(getattr(optimizer, "param_groups", None), list):
            raise GradwoodError(
                f"The optimizer is a {type(optimizer).__name__}. Pass a gw.optim.SGD or a "
                "torch.optim optimizer, built on the same parameters."
            )
        self._config = config = TrainConfig() if config is None else config
        if not isinstance(config, TrainConfig):
            raise GradwoodError(f"config must be a gw.TrainConfig(...), not {config!r}.")
        self._weights = Weights(params)
        optimized = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        if optimized and not self.params and isinstance(params, Iterator):
            raise GradwoodError("params is an iterator that has been used up. Pass the module.")
        if self.params and optimized.isdisjoint(map(id, self.params)):
            warnings.warn(
                "The optimizer holds none of the Trainer's parameters, so they will not change. "
                "Build it on the same model.",
                stacklevel=2,
            )
        if config.device is not None:
            self._weights.move_to(_usable_device(config.device))
            if optimizer.state:  # loading a state moves it to its parameters
                optimizer.load_state_dict(optimizer.state_dict())
        first = next(iter(self.params), None)
        self._device = torch.device(config.device or "cpu") if first is None else first.device
        stays = config.device is None and self._device.type == "cpu"
        self._batch_device = None if stays else self._device
        self._precision = config.dtype
        self._updater = Updater(optimizer, config, self._device, self._weights.name_of)
        self._loss_fn: Callable[[Any, Any], Tensor] | None = None
        self._val_metrics: dict[str, NetMetric] = {}
        self._callbacks: list[loop.Callback] = []
        self._metrics = loop.MetricsTracker()
        self._modes = modules.TrainModes(optimizer)
        self._training_check = ExhaustionCheck("batch_fn")
        self._validation_check = ExhaustionCheck("The validation data")
        self._prediction_check = ExhaustionCheck("The data to predict")
        self._unused_seed = config.seed
        self._warned_of_validation = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_scorers" in state:  # from 0.1.0, whose parts lack some of today's attributes
            weights, updater = state.pop("_weights"), state.pop("_updater")
            params = weights._named if weights.module is None else weights.module
            Trainer.__init__(self, params, updater.optimizer, state["_config"])
            vars(self._updater).update(vars(updater), _name_of=self._weights.name_of)
            state["_val_metrics"] = state.pop("_scorers")
        vars(self).update(state)

    @property
    def config(self) -> TrainConfig:
        return self._config

    @property
    def optimizer(self) -> Any:
        return self._updater.optimizer

    @property
    def params(self) -> list[Tensor]:
        """The parameters, each once, in order. Assigning to an item replaces that parameter."""
        return ParameterList(self._weights.parameters(), self._weights.named, self._replace)

    def _replace(self, replacements: Replacements) -> None:
        self._weights.replace(replacements)
        self._updater.replace(replacements)

    @property
    def callbacks(self) -> list[loop.Callback]:
        return self._callbacks

    @property
    def metrics(self) -> loop.MetricsTracker:
        """The history of all calls so far."""
        return self._metrics

    @property
    def skipped_updates(self) -> int:
        """How many updates `on_nonfinite="skip"` has dropped."""
        return self._updater.skipped

    @property
    def lr(self) -> float:
        """The learning rate of the optimizer's first group."""
        return self._updater.lr

    def set_lr(self, lr: float) -> None:
        """Set the learning rate of every group."""
        self._updater.set_lr(lr)

    def set_loss(self, fn: Callable[[Any, Any], Tensor]) -> None:
        """Set `fn(outputs, targets)`, which returns the mean loss over a batch's size."""
        if isinstance(fn, type) or not callable(fn):
            raise GradwoodError(
                f"set_loss takes a function or a loss such as MSELoss(), not {fn!r}."
            )
        if isinstance(fn, Module) and self._batch_device is not None:
            fn.to(self._batch_device)
        self._loss_fn = fn

    def add_callback(self, callback: loop.Callback) -> None:
        if isinstance(callback, type) or not any(name[:3] == "on_" for name in dir(callback)):
            fix = " A scheduler goes in gw.loop.Schedule(...)." * hasattr(callback, "optimizer")
            raise GradwoodError(
                f"add_callback takes an instance of a Callback, not {callback!r}.{fix}"
            )
        self._callbacks.append(callback)

    def add_metric(
        self,
        name: str,
        fn: Callable[[Any, Any], Any] | None = None,
        *,
        maximize: bool | None = None,
    ) -> None:
        """Score each validation with `fn(outputs, targets)`, or the built-in metric so named.

        `maximize` says whether higher is better, if `fn` has no `higher_is_better` that does.
        """
        if name in ("loss", "val_loss", "step_loss", "lr", "epoch", "step", "elapsed_secs"):
            raise GradwoodError(f"The name {name!r} is taken. Give the metric another.")
        if fn is None:
            metric = built_in(name, lambda: self._loss_fn)
        else:
            metric = NetMetric(fn, direction_of(name, fn))
        self._val_metrics[name] = metric if maximize is None else NetMetric(metric.score, maximize)

    def train(
        self,
        max_epochs: int,
        batch_fn: BatchFn,
        forward_fn: ForwardFn | None = None,
        *,
        val_fn: BatchFn | None = None,
        resume: StrPath | dict[str, Any] | None = None,
    ) -> loop.TrainResult:
        """Train on `batch_fn()` each epoch, and validate on `val_fn()` after it.

        `resume` is a checkpoint or a `Checkpoint`'s folder; `max_epochs` includes its epochs.
        """
        if not isinstance(max_epochs, Real):
            raise GradwoodError(f"train takes the number of epochs first, not {max_epochs!r}.")
        forward_fn = self._forward_or_module(forward_fn)
        for name, function in (("batch_fn", batch_fn), ("val_fn", val_fn)):
            if not callable(function) and (function is not None or name == "batch_fn"):
                raise GradwoodError(
                    f"{name} is a {type(function).__name__}. Pass a function that returns the "
                    "batches, such as `lambda: loader`."
                )
        if isinstance(resume, bool):
            raise GradwoodError(
                f"resume takes the path of a checkpoint or its folder, or None, not {resume}."
            )
        if self._val_metrics and val_fn is None:
            raise GradwoodError("Metrics are scored on validation batches. Pass val_fn.")
        saves = any(isinstance(callback, loop.Checkpoint) for callback in self._callbacks)
        called = modules_referenced_by(forward_fn, self._loss_fn)
        validate = partial(self._evaluate, forward_fn, self._val_metrics)
        trainable = NetTrainable(
            self._updater,
            self._weights,
            self._metrics,
            self._val_metrics,
            self._batch_device,
            BatchSource(batch_fn, self._training_check, self._device, saves or resume is not None),
            partial(self._prepare, forward_fn, called),
            partial(self._loss, forward_fn),
            None if val_fn is None else partial(validate, val_fn),
        )
        with self._data_parallel(forward_fn, broadcast=True):
            self._updater.begin_run()
            trainable.prepare()
            result = loop.run(
                trainable,
                max_epochs,
                self._callbacks,
                history=self._metrics,
                log_interval=self._config.log_interval,
                resume=resume,
            )
            self._updater.require_finite_weights()
        return result

    def train_step(self, batch: Any, forward_fn: ForwardFn | None = None) -> float:
        """Train on one batch and return its loss. It counts toward the accumulation window."""
        forward_fn = self._forward_or_module(forward_fn)
        with self._data_parallel(forward_fn):
            self._prepare(forward_fn)
            batch = as_batch(batch, self._batch_device)
            size = sum_over_workers(batch.size)[0] if self._updater.replicas else batch.size
            loss_of = partial(self._loss, forward_fn)
            loss, _ = self._updater.add(loss_of, batch, size, self._metrics.steps)
        self._metrics.steps += 1
        return loss

    def evaluate(
        self, batches: BatchFn | Iterable[Any], forward_fn: ForwardFn | None = None
    ) -> float:
        """Return the mean loss over the examples of these batches, or 0.0 if there are none."""
        forward_fn = self._forward_or_module(forward_fn)
        with distributed() as workers:
            if workers.size > 1 and self._updater.replicas is None:
                Replicas(self._roots(forward_fn)).broadcast_weights(self.params)
            scores = self._evaluate(forward_fn, {}, batches)
        return 0.0 if scores is None or scores.val_loss is None else scores.val_loss

    def predict(self, inputs: Any, forward_fn: ForwardFn | None = None) -> Any:
        """Return the outputs for one batch's inputs, in eval mode and without gradients.

        Given a DataLoader, an iterator, a function that returns batches or a list of `Batch`es,
        it returns their outputs joined together.
        """
        forward_fn = self._forward_or_module(forward_fn)
        outputs, counts = [], []
        with self._evaluating(forward_fn), self._autocast():
            if not is_batch_source(inputs):
                inputs = inputs.inputs if isinstance(inputs, Batch) else inputs
                return self._outputs(forward_fn, inputs)
            self._prediction_check.open(items := iterable_of(inputs))
            for item in map(inputs_of, items):
                outputs.append(self._outputs(forward_fn, item))
                counts.append(count_of(outputs[-1], item))
        self._prediction_check.close(bool(outputs), together=False)
        return joined(outputs, counts) if outputs else torch.empty(0)

    def save(self, path: StrPath, name: str = "", architecture: str = "") -> None:
        """Write the parameters and buffers as safetensors, under their names."""
        self._weights.save(path, {"name": name, "architecture": architecture}, None)

    def save_with_names(
        self, path: StrPath, name: str, architecture: str, param_names: Sequence[str]
    ) -> None:
        """Like `save`, with a name for each of `params`."""
        self._weights.save(path, {"name": name, "architecture": architecture}, param_names)

    def load(self, path: StrPath) -> None:
        """Take the parameters and buffers from a safetensors file, a checkpoint or its folder."""
        path = checkpoint_at(path)
        if not is_checkpoint(path):
            self._weights.load(path)
            return
        state = read_state(path)
        if state.get("kind") != NetTrainable.kind:
            raise GradwoodError(f"{path} is not a net's checkpoint.")
        self._weights.assign(state["model"]["weights"], str(path))

    def _forward_or_module(self, forward_fn: ForwardFn | None) -> ForwardFn:
        chosen = self._weights.module if forward_fn is None else forward_fn
        if chosen is None:
            raise GradwoodError("This Trainer holds plain tensors, so it needs a forward_fn.")
        return chosen

    def _roots(self, forward_fn: ForwardFn) -> list[Module]:
        given = (self._weights.module, getattr(forward_fn, "__self__", forward_fn), self._loss_fn)
        candidates = (*given, *self._weights.roots)  # in this order, since checkpoints go by it
        return list(dict.fromkeys(root for root in candidates if isinstance(root, Module)))

    def _evaluating(self, forward_fn: ForwardFn) -> AbstractContextManager[None]:
        called = modules_referenced_by(forward_fn, self._loss_fn)
        return modules.evaluating(list(dict.fromkeys([*self._roots(forward_fn), *called])))

    @contextmanager
    def _data_parallel(self, forward_fn: ForwardFn, *, broadcast: bool = False) -> Iterator[None]:
        """Join the process group, if there is one. All begin with rank 0's weights."""
        with distributed() as workers:
            if workers.size == 1:
                self._updater.replicas = None
                yield
                return
            roots, replicas = self._roots(forward_fn), self._updater.replicas
            if replicas is None or not replicas.fits(roots):
                replicas, broadcast = Replicas(roots), True
            if broadcast:
                self._updater.track(self.params, roots)
                replicas.broadcast_weights(self._updater.parameters)
            self._updater.replicas = replicas
            with replicas.manual_sync():
                yield

    def _prepare(self, forward_fn: ForwardFn, called: Sequence[Module] = ()) -> None:
        if self._unused_seed is not None:
            randomness.seed_all((self._unused_seed + current().rank) % 2**64)
            self._unused_seed = None
        roots = self._roots(forward_fn)
        self._modes.start(roots)
        self._updater.track(self._weights.parameters(), [*roots, *called])

    def _autocast(self) -> Any:
        if self._precision is torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, self._precision)

    def _loss(self, forward_fn: ForwardFn, batch: Batch) -> Tensor:
        with self._autocast():
            return self._loss_of_outputs(forward_fn(batch.inputs), batch.targets)

    def _outputs(self, forward_fn: ForwardFn, inputs: Any) -> Any:
        forward = partial(forward_fn, to_device(inputs, self._batch_device))
        try:
            return forward()
        except (Exception, SystemExit) as error:
            nonfinite_report.add_blame(error, forward)
            raise

    def _loss_of_outputs(self, outputs: Any, targets: Any) -> Tensor:
        if self._loss_fn is None:
            raise GradwoodError("No loss function is set. Call set_loss first.")
        loss = self._loss_fn(outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            kind = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise GradwoodError(
                f"The loss function returned {kind}. Make it return the batch's mean loss, "
                "as a tensor of one value."
            )
        return loss

    def _evaluate(
        self, forward_fn: ForwardFn, metrics: dict[str, NetMetric], batches: BatchFn | Iterable[Any]
    ) -> loop.Evaluation | None:
        loss_sum = size = n_batches = 0.0
        kept = []
        with self._evaluating(forward_fn):
            self._validation_check.open(items := iterable_of(batches))
            for item in items:
                batch = as_batch(item, self._batch_device)
                n_batches += 1
                if not batch.size:
                    continue
                replay = partial(self._loss, forward_fn, batch)
                try:
                    with self._autocast():
                        outputs = forward_fn(batch.inputs)
                        loss = self._loss_of_outputs(outputs, batch.targets).item()
                except (Exception, SystemExit) as error:
                    nonfinite_report.add_blame(error, replay)
                    raise
                if not math.isfinite(loss) and not self._warned_of_validation:
                    self._warned_of_validation = True
                    warnings.warn(nonfinite_report.in_validation(loss, batch, replay), stacklevel=2)
                loss_sum += loss * batch.size
                size += batch.size
                if metrics:
                    count = count_of(outputs, batch.targets, batch.inputs)
                    kept.append((copied_to_cpu(outputs), copied_to_cpu(batch.targets), count))
            loss_sum, size, n_batches = sum_over_workers(loss_sum, size, n_batches)
            self._validation_check.close(bool(n_batches))
            if not size:
                return None
            scores = scores_of(kept, metrics)
        return loop.Evaluation(loss_sum / size, scores)


def _usable_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise GradwoodError(f"The device {device!r} can't be used: {cause}") from error
