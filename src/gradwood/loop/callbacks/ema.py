"""An exponential moving average of a net's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gradwood.loop.callback import Callback, CallbackContext
from gradwood.loop.history import MetricsTracker
from gradwood.runtime.errors import GradwoodError


class EMA(Callback):
    """Average the trained parameters after each update, as PyTorch's `AveragedModel` does.

    The average is what is validated, what `restore_best` restores, what `Trainer.load` takes from
    a checkpoint, and what the model holds when training ends.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise GradwoodError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self.decay = decay
        self._model: Any = None
        self._averages: dict[str, Any] = {}  # only these, since a frozen base model may be large
        self._history: MetricsTracker | None = None  # of the previous call
        self._is_settled = False

    def on_train_begin(self, context: CallbackContext) -> None:
        run = context.run
        if not hasattr(run.model, "use_average"):
            raise GradwoodError("EMA averages a net's weights. Add it to a gw.Trainer.")
        self._model, self._is_settled = run.model.use_average(self), False
        if not run.continues(self._history):
            self._averages = {}
        self._history = run.history

    def on_update_end(self, context: CallbackContext) -> None:
        if pairs := self._pairs():
            update = import_module("torch.optim.swa_utils").get_ema_multi_avg_fn(self.decay)
            update([mean for _, mean in pairs], [live.to(mean) for live, mean in pairs], None)
        for name, parameter in self._model.named_parameters():
            if name not in self._averages and parameter.requires_grad:
                self._start(name, parameter, parameter)

    def _start(self, name: str, parameter: Any, values: Any) -> None:
        """In half precision, most steps of an average would be lost in rounding."""
        torch = import_module("torch")
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        self._averages[name] = values.detach().to(parameter.device, dtype, copy=True)

    def on_train_end(self, context: CallbackContext) -> None:
        if not self._is_settled:
            for live, average in self._pairs():
                live.copy_(average)

    def settle(self) -> None:
        """Take the model's weights, which are an earlier average, as the final one."""
        self._is_settled = True
        for live, average in self._pairs():
            average.copy_(live)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the model for a while."""
        kept = [(live, live.clone(), average) for live, average in self._pairs()]
        try:
            for live, _, average in kept:
                live.copy_(average)
            yield
        finally:
            for live, values, _ in kept:
                live.copy_(values)

    def _pairs(self) -> list[tuple[Any, Any]]:
        live = dict(self._model.named_parameters())
        return [(live[name].detach(), average) for name, average in self._averages.items()]

    def weights(self) -> dict[str, Any]:
        """Return the model's state, with the averages in place of its parameters."""
        live = dict(self._model.named_parameters())
        means = {id(live[name]): it.to(live[name].dtype) for name, it in self._averages.items()}
        state = self._model.state_dict(keep_vars=True)
        return {name: means.get(id(value), value) for name, value in state.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = {}
        for name, parameter in self._model.named_parameters():
            if name in state["weights"]:
                self._start(name, parameter, state["weights"][name])
