"""A model and a callback for the loop's tests."""

from gradwood import loop
from gradwood.loop import CallbackAction


class Counting(loop.Trainable):
    """Its whole model is the number of steps taken. Validation losses are read from a list."""

    lr = 0.5

    def __init__(self, length=3, scores=None):
        self.length, self.scores = length, scores
        self.taken, self.opened, self.rates = 0, [], []

    def set_lr(self, lr):
        self.lr = lr

    def batches(self, epoch, done):
        self.opened.append(epoch)
        return range(done, self.length), self.length

    def step(self, batch):
        self.taken += 1
        self.rates.append(self.lr)
        return 10.0 - self.taken, batch + 1

    def end_epoch(self):
        if self.scores is not None:
            score = self.scores[self.opened[-1]]
            return loop.Evaluation(score, {"gain": -score})

    def maximizes(self, metric):
        return metric == "gain"

    def snapshot(self):
        return self.taken

    def restore(self, snapshot):
        self.taken = snapshot

    def state_dict(self):
        return {"taken": self.taken, "lr": self.lr}

    def load_state_dict(self, state):
        self.taken, self.lr = state["taken"], state["lr"]


class Listener:
    """Records every event, and answers the `nth` of one kind with `act()`."""

    def __init__(self, event=None, nth=0, act=lambda: CallbackAction.STOP):
        self.events, self.trigger, self.act = [], (event, nth + 1), act

    def __getattr__(self, name):
        if not name.startswith("on_"):
            raise AttributeError(name)

        def hook(context):
            self.events.append((name[3:], context))
            return self.act() if (name[3:], len(self.of(name[3:]))) == self.trigger else None

        return hook

    def of(self, event):
        return [context for name, context in self.events if name == event]


def crash():
    raise ZeroDivisionError
