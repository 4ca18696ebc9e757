"""An exponential moving average of a net's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gradwood.loop.callback import Callback, CallbackContext
from gradwood.loop.history import MetricsTracker
from gradwood.runtime.errors import GradwoodError


class EMA(Callback):
    """Average the parameters after each update, with PyTorch's `AveragedModel`.

    The average is what is validated, what `restore_best` restores, what `Trainer.load` takes from
    a checkpoint, and what the model holds when training ends.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise GradwoodError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self.decay = decay
        self._model: Any = None
        self._averaged: Any = None
        self._history: MetricsTracker | None = None  # of the previous call
        self._is_settled = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(EMA(self.decay))  # PyTorch's averaging function can't be pickled

    def on_train_begin(self, context: CallbackContext) -> None:
        run = context.run
        if not hasattr(run.model, "use_average"):
            raise GradwoodError("EMA averages a net's weights. Add it to a gw.Trainer.")
        self._model, self._is_settled = run.model.use_average(self), False
        if not run.continues(self._history):
            swa = import_module("torch.optim.swa_utils")
            average = swa.get_ema_multi_avg_fn(self.decay)
            self._averaged = swa.AveragedModel(self._model, multi_avg_fn=average)
        self._history = run.history

    def on_update_end(self, context: CallbackContext) -> None:
        self._averaged.update_parameters(self._model)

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
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, average in self._pairs():
            kept = live.clone()
            live.copy_(average)
            average.copy_(kept)

    def _pairs(self) -> list[tuple[Any, Any]]:
        pairs = zip(self._model.parameters(), self._averaged.module.parameters(), strict=True)
        return [(live.detach(), average.detach()) for live, average in pairs]

    def weights(self) -> dict[str, Any]:
        """Return the average's own tensors, under the model's names."""
        return self._averaged.module.state_dict(keep_vars=True)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights(), "count": int(self._averaged.n_averaged)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averaged.module.load_state_dict(state["weights"])
        self._averaged.n_averaged.fill_(state["count"])
