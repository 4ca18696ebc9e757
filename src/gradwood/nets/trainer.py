"""The Trainer."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn import Module

from gradwood import loop
from gradwood.debug.health.history import Health
from gradwood.debug.steps.references import referenced_by
from gradwood.debug.tracing import add_blame
from gradwood.loop.callback import require_known_hooks
from gradwood.loop.files.checkpoint_names import checkpoint_at
from gradwood.loop.files.state_file import read_state
from gradwood.loop.pytorch import randomness
from gradwood.loop.pytorch.nests import to_device
from gradwood.nets.config import TrainConfig
from gradwood.nets.data import forward
from gradwood.nets.data.batch import (
    Batch,
    MappingBatch,
    as_batch,
    inputs_of,
    is_batch_source,
    iterable_of,
)
from gradwood.nets.data.batch_source import BatchSource, ExhaustionCheck
from gradwood.nets.data.forward import ForwardFn, Loss, LossFn
from gradwood.nets.data.joining import count_of, joined
from gradwood.nets.distributed.replicas import Replicas, sum_over_workers
from gradwood.nets.evaluation import Metrics, Totals
from gradwood.nets.scoring import NetMetric, StreamingMetric, built_in, direction_of
from gradwood.nets.state import modules
from gradwood.nets.state.parameter_list import ParameterList, Replacements
from gradwood.nets.state.weights import Weights, is_checkpoint
from gradwood.nets.step import nonfinite_report, optimizers
from gradwood.nets.step.alternating import AlternatingUpdater
from gradwood.nets.step.updater import Updater
from gradwood.nets.trainable import NetTrainable
from gradwood.runtime.distributed.cluster import distributed
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.workers import current

#: Batches, or a function that returns them.
Batches = Callable[[], Iterable[Any]] | Iterable[Any]


class Trainer:
    """Trains a module, a list of tensors, or a mapping of names to tensors.

    `optimizer` is `gradwood.optim.SGD` or any of `torch.optim`, or a list or mapping of several.
    Under torchrun, every worker makes the same calls of `train`, `train_step` and `evaluate`, each
    with its own batches.
    """

    def __init__(self, params: Any, optimizer: Any, config: TrainConfig | None = None) -> None:
        self._optimizer, self._optimizers = optimizer, optimizers.by_name(optimizer)
        members = list(self._optimizers.values())
        optimizer = optimizers.as_one(members)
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
            for member in members:
                if member.state:  # loading a state moves it to its parameters
                    member.load_state_dict(member.state_dict())
        first = next(iter(self.params), None)
        self._device = torch.device(config.device or "cpu") if first is None else first.device
        stays = config.device is None and self._device.type == "cpu"
        self._batch_device = None if stays else self._device
        self._precision = config.dtype
        self._failures = nonfinite_report.Failures(self._weights, members, config.dtype)
        self._updater = Updater(optimizer, config, self._device, self._failures)
        self._loss_fn: LossFn | None = None
        self._turns: dict[str, LossFn] = {}  # by optimizer, if they alternate
        self._val_metrics: dict[str, NetMetric | StreamingMetric] = {}
        self._callbacks: list[loop.Callback] = []
        self._metrics = loop.MetricsTracker()
        self._modes = modules.TrainModes(optimizer)
        self._training_check = ExhaustionCheck("batch_fn")
        self._validation_check = ExhaustionCheck("The validation data")
        self._prediction_check = ExhaustionCheck("The data to predict")
        self._unused_seed = config.seed
        self._warned_of_validation = False
        self._passes_whole = False  # it was trained on pairs whose inputs are a mapping

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The parts of an earlier release's Trainer lack some of today's attributes.
        if "_turns" not in state:
            weights, updater = state.pop("_weights"), state.pop("_updater")
            params = weights._named if weights.module is None else weights.module
            Trainer.__init__(self, params, updater.optimizer, state["_config"])
            vars(self._updater).update(vars(updater), _name_of=self._weights.name_of)
            state.setdefault("_val_metrics", state.pop("_scorers", {}))
        vars(self).update(state)

    @property
    def config(self) -> TrainConfig:
        return self._config

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the list or mapping of them, as it was given."""
        return self._optimizer

    @property
    def loss_fn(self) -> LossFn | None:
        """What `set_loss` was given, for the first turn if there are several."""
        return self._loss_fn

    @property
    def health(self) -> Health:
        """The losses, gradient norms and updates so far. `health.write(path)` makes a page."""
        return self._failures.health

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

    def set_loss(self, fn: LossFn, *, optimizer: Any = None) -> None:
        """Set `fn(outputs, targets)`, which returns the mean loss over a batch's size.

        It may return a dict with that under "loss", and parts to log. Given a loss for each
        `optimizer`, they take turns in the order of these calls.
        """
        if isinstance(fn, type) or not callable(fn):
            raise GradwoodError(
                f"set_loss takes a function or a loss such as MSELoss(), not {fn!r}."
            )
        if isinstance(fn, Module) and self._batch_device is not None:
            fn.to(self._batch_device)
        order = list(self._turns)
        self._turns = {} if optimizer is None else self._turns | {self._name_of(optimizer): fn}
        self._loss_fn = next(iter(self._turns.values()), fn)
        if list(self._turns) != order:
            parts = self._config, self._device, self._failures
            if self._turns:
                taking_turns = {name: self._optimizers[name] for name in self._turns}
                self._updater = AlternatingUpdater(taking_turns, *parts)
            else:
                self._updater = Updater(optimizers.as_one([*self._optimizers.values()]), *parts)

    def _name_of(self, optimizer: Any) -> str:
        for name, member in self._optimizers.items():
            if optimizer is member or optimizer == name:
                return name
        raise GradwoodError(
            "set_loss's optimizer must be one of the Trainer's, or one of the names "
            f"{', '.join(self._optimizers)}."
        )

    def add_callback(self, callback: loop.Callback) -> None:
        if isinstance(callback, type) or not any(name[:3] == "on_" for name in dir(callback)):
            fix = " A scheduler goes in gw.loop.Schedule(...)." * hasattr(callback, "optimizer")
            raise GradwoodError(
                f"add_callback takes an instance of a Callback, not {callback!r}.{fix}"
            )
        require_known_hooks(callback)
        self._callbacks.append(callback)

    def add_metric(self, name: str | Any, fn: Any = None, *, maximize: bool | None = None) -> None:
        """Score each validation with `fn(outputs, targets)`, or the built-in metric so named.

        `fn` may instead have `update`, `compute` and `reset`, and then needs no name. `maximize`
        says whether higher is better, if `fn` has no `higher_is_better` that does.
        """
        if fn is None and StreamingMetric.accepts(name):
            name, fn = "" if hasattr(name, "items") else type(name).__name__, name
        if not isinstance(name, str) or isinstance(fn, type):
            raise GradwoodError("add_metric takes a name, and then a function or a metric object.")
        if name in forward.RESERVED_NAMES:
            raise GradwoodError(f"The name {name!r} is taken. Give the metric another.")
        if StreamingMetric.accepts(fn):
            streaming = StreamingMetric(name, fn, maximize)
            self._val_metrics[name or " ".join(streaming.directions())] = streaming
            return
        if fn is None:
            metric = built_in(name, lambda: self._loss_fn)
        else:
            metric = NetMetric(fn, direction_of(name, fn))
        self._val_metrics[name] = metric if maximize is None else NetMetric(metric.score, maximize)

    def train(
        self,
        max_epochs: int | None = None,
        batch_fn: Batches | None = None,
        forward_fn: ForwardFn | None = None,
        *,
        val_fn: Batches | None = None,
        resume: StrPath | dict[str, Any] | None = None,
        max_steps: int | None = None,
        validate_every: int | None = None,
    ) -> loop.TrainResult:
        """Train on `batch_fn` each epoch, and validate on `val_fn` after it.

        Each is a loader, or a function that returns one. `max_steps` and `validate_every` count
        updates. `resume` is a checkpoint or a `Checkpoint`'s folder, and both limits include what
        it had done.
        """
        if not isinstance(max_epochs, Real | None):
            raise GradwoodError(
                f"train takes the number of epochs first, or None, not {max_epochs!r}."
            )
        forward_fn = self._forward_or_module(forward_fn)
        for name, batches in (("batch_fn", batch_fn), ("val_fn", val_fn)):
            is_source = (
                callable(batches)
                or isinstance(batches, Iterable)
                or hasattr(batches, "__getitem__")
            )
            if not is_source and (batches is not None or name == "batch_fn"):
                raise GradwoodError(
                    f"{name} is a {type(batches).__name__}. Pass a DataLoader or a list of "
                    "batches, or a function that returns them."
                )
        if isinstance(resume, bool):
            raise GradwoodError(
                f"resume takes the path of a checkpoint or its folder, or None, not {resume}."
            )
        if self._val_metrics and val_fn is None:
            raise GradwoodError("Metrics are scored on validation batches. Pass val_fn.")
        folders = [it.directory for it in self._callbacks if isinstance(it, loop.Checkpoint)]
        self._choose_failure_folder(folders)
        resumable = bool(folders) or resume is not None
        called = self._called(forward_fn)
        validate = partial(self._evaluate, forward_fn, self._val_metrics)
        trainable = NetTrainable(
            self._updater,
            self._weights,
            self._metrics,
            self._val_metrics,
            partial(as_batch, device=self._batch_device, shifts=self._shifts(forward_fn)),
            BatchSource(
                partial(iterable_of, batch_fn), self._training_check, self._device, resumable
            ),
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
                max_steps=max_steps,
                validate_every=validate_every,
            )
            self._updater.require_finite_weights()
        return result

    def _choose_failure_folder(self, checkpoints: Sequence[Path] = ()) -> None:
        given = self._config.save_failed_step
        if isinstance(given, bool):
            self._failures.folder = next(iter(checkpoints), Path()) if given else None
        else:
            self._failures.folder = Path(given)

    def train_step(self, batch: Any, forward_fn: ForwardFn | None = None) -> float:
        """Train on one batch and return its loss. It counts toward the accumulation window."""
        forward_fn = self._forward_or_module(forward_fn)
        with self._data_parallel(forward_fn):
            self._prepare(forward_fn)
            self._choose_failure_folder()
            shifts = partial(forward.predicts_next_token, self._roots(forward_fn))
            batch = as_batch(batch, self._batch_device, shifts)
            size = sum_over_workers(batch.size)[0] if self._updater.replicas else batch.size
            loss_of = partial(self._loss, forward_fn)
            loss, _ = self._updater.add(loss_of, batch, size, self._metrics.steps)
        self._metrics.steps += 1
        return loss

    @overload
    def evaluate(
        self,
        batches: Batches,
        forward_fn: ForwardFn | None = None,
        *,
        metrics: Literal[False] = False,
    ) -> float: ...

    @overload
    def evaluate(
        self, batches: Batches, forward_fn: ForwardFn | None = None, *, metrics: Literal[True]
    ) -> dict[str, float]: ...

    def evaluate(
        self, batches: Batches, forward_fn: ForwardFn | None = None, *, metrics: bool = False
    ) -> float | dict[str, float]:
        """Return the mean loss over the examples of these batches, or 0.0 if there are none.

        With `metrics`, return a dict of "val_loss", its parts, and the metrics that were added.
        """
        forward_fn = self._forward_or_module(forward_fn)
        with distributed() as workers:
            if workers.size > 1 and self._updater.replicas is None:
                Replicas(self._roots(forward_fn)).broadcast_weights(self.params)
            scores = self._evaluate(forward_fn, self._val_metrics if metrics else {}, batches)
        if scores is None or scores.val_loss is None:
            return {} if metrics else 0.0
        return {"val_loss": scores.val_loss, **scores.metrics} if metrics else scores.val_loss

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
        model = state["model"]
        self._weights.assign(model.get("average") or model["weights"], str(path))

    def _forward_or_module(self, forward_fn: ForwardFn | None) -> ForwardFn:
        chosen = self._weights.module if forward_fn is None else forward_fn
        if chosen is None:
            raise GradwoodError("This Trainer holds plain tensors, so it needs a forward_fn.")
        return chosen

    def _roots(self, forward_fn: ForwardFn) -> list[Module]:
        given = (self._weights.module, getattr(forward_fn, "__self__", forward_fn), self._loss_fn)
        # In this order, since checkpoints go by it.
        candidates = (*given, *self._turns.values(), *self._weights.roots)
        return list(dict.fromkeys(root for root in candidates if isinstance(root, Module)))

    def _called(self, forward_fn: ForwardFn) -> list[Module]:
        return referenced_by(Module, forward_fn, self._loss_fn, *self._turns.values())

    def _shifts(self, forward_fn: ForwardFn) -> Callable[[], bool]:
        return cache(lambda: forward.predicts_next_token(self._roots(forward_fn)))

    def _evaluating(self, forward_fn: ForwardFn) -> AbstractContextManager[None]:
        called = self._called(forward_fn)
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
        if self._turns and (idle := [name for name in self._optimizers if name not in self._turns]):
            raise GradwoodError(f"{idle[0]} has no loss. Call set_loss(fn, optimizer=...) for it.")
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

    def _loss(self, forward_fn: ForwardFn, batch: Batch, turn: int = 0) -> Loss:
        loss_fn = list(self._turns.values())[turn] if turn else self._loss_fn
        is_pair = loss_fn is not None and not isinstance(batch, MappingBatch)
        self._passes_whole = is_pair and isinstance(batch.inputs, Mapping)
        with self._autocast():
            return forward.loss_of(forward.outputs_for(forward_fn, batch, loss_fn), batch, loss_fn)

    def _outputs(self, forward_fn: ForwardFn, inputs: Any) -> Any:
        function = forward_fn if self._passes_whole else partial(forward.call, forward_fn)
        call = partial(function, to_device(inputs, self._batch_device))
        try:
            return call()
        except (Exception, SystemExit) as error:
            add_blame(error, call)
            raise

    def _evaluate(
        self, forward_fn: ForwardFn, metrics: Metrics, batches: Batches
    ) -> loop.Evaluation | None:
        shifts, n_batches = self._shifts(forward_fn), 0
        totals = Totals(metrics, self._device, shifts)
        with self._evaluating(forward_fn):
            self._validation_check.open(items := iterable_of(batches))
            for item in items:
                batch = as_batch(item, self._batch_device, shifts)
                n_batches += 1
                if batch.size:
                    totals.add(batch, *self._validation_losses(forward_fn, batch))
            self._validation_check.close(bool(sum_over_workers(n_batches)[0]))
            return totals.result()

    def _validation_losses(
        self, forward_fn: ForwardFn, batch: Batch
    ) -> tuple[Any, dict[str, float]]:
        """Return a batch's outputs, and its loss with the parts."""

        def replay() -> Tensor:
            return self._loss(forward_fn, batch).total

        try:
            with self._autocast():
                outputs = forward.outputs_for(forward_fn, batch, self._loss_fn)
                total, parts = forward.loss_of(outputs, batch, self._loss_fn)
                losses = {"loss": total.item(), **parts}
                for turn, (name, loss_fn) in enumerate(self._turns.items()):
                    if turn:
                        total, parts = forward.loss_of(outputs, batch, loss_fn)
                    losses |= {f"{name}_loss": total.item(), **parts}
        except (Exception, SystemExit) as error:
            add_blame(error, replay)
            raise
        if not math.isfinite(losses["loss"]) and not self._warned_of_validation:
            self._warned_of_validation = True
            warnings.warn(
                nonfinite_report.in_validation(losses["loss"], batch, replay), stacklevel=3
            )
        return outputs, losses


def _usable_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise GradwoodError(f"The device {device!r} can't be used: {cause}") from error
