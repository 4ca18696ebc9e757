"""The guard on failing runs, on runs that are ruined with a finite loss, and on healthy ones."""

import copy
import inspect
import math
import pickle
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from nets.kit import assert_same_bits, make_batches, make_net, make_trainer  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.functional import binary_cross_entropy, mse_loss  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import gradwood as gw  # noqa: E402


class Run:
    """Three healthy steps, and then whatever a subclass does when `late`."""

    steps, phase, reached = 6, None, ""

    def __init__(self):
        self.net = self.build()
        self.optimizer, self.late = self.make_optimizer(), False
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)

    def build(self):
        return make_net(noisy=True)

    def make_optimizer(self):
        return torch.optim.Adam(self.net.parameters(), 0.01)

    def loss(self, x, y):
        return mse_loss(self.net(x), y)

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(*batch)
        self.scaler.scale(loss).backward()
        self.update()
        return loss

    def train(self, guard=None):
        for index, batch in enumerate(make_batches(*[4] * self.steps)):
            self.late = index >= 3
            self.step(batch) if guard is None else guard.run(self.step, batch)


class LogInTheLoss(Run):
    phase, reached = "forward", "the loss"

    def loss(self, x, y):
        return (self.net(x).sigmoid() - int(self.late)).log().mean()  # culprit


class SlopeOfARoot(Run):
    phase, reached = "backward", ""

    def loss(self, x, y):
        return (self.net(x).square() * (not self.late)).sqrt().mean()  # culprit


class InfiniteLossWithFiniteGradients(Run):
    phase, reached = "forward", "the loss"

    def loss(self, x, y):
        return super().loss(x, y) + torch.tensor(1.0 - self.late).reciprocal()  # culprit


class InfInABuffer(Run):
    phase, reached = "forward", "the buffer 1.running_var"

    def loss(self, x, y):
        return mse_loss(self.net(x * (1e21 if self.late else 1)), y)  # culprit


class InfInAdam(Run):
    phase, reached = "optimizer", "exp_avg_sq"

    def loss(self, x, y):
        return super().loss(x, y) * (1e25 if self.late else 1)

    def update(self):
        self.optimizer.step()  # culprit


class NormOverflows(InfInAdam):
    phase, reached = "optimizer", "the gradient norm"

    def update(self):
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)  # culprit
        self.optimizer.step()


class EpsilonInHalf(Run):
    phase, reached = "optimizer", "parameter"

    def build(self):
        return make_net().half()

    def loss(self, x, y):
        return self.net(x.half() * 0).mean()

    def update(self):
        self.optimizer.step()  # culprit


class ScalerSkipsForEver(SlopeOfARoot):
    steps, reached = 30, "gradient"

    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cpu")


class FusedScalerSkipsForEver(ScalerSkipsForEver):
    def make_optimizer(self):
        return torch.optim.Adam(self.net.parameters(), 0.01, fused=True)


class GradientPenalty(Run):
    phase, reached = "backward", ""

    def loss(self, x, y):
        x = x.clone().requires_grad_()
        total = (self.net(x) * (not self.late)).sum()
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        return slope.square().sum(1).sqrt().mean()  # culprit


FAILING = [
    LogInTheLoss,
    SlopeOfARoot,
    InfiniteLossWithFiniteGradients,
    InfInABuffer,
    InfInAdam,
    NormOverflows,
    EpsilonInHalf,
    ScalerSkipsForEver,
    FusedScalerSkipsForEver,
]


class Repaired(Run):
    loss = SlopeOfARoot.loss

    def repair(self, *_):
        for parameter in self.net.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)

    def update(self):
        self.repair()
        self.optimizer.step()


class RepairedByTheOptimizer(Repaired):
    def update(self):
        with self.optimizer.register_step_pre_hook(self.repair):
            self.optimizer.step()


class RepairedAfterClipping(Repaired):
    def update(self):
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        super().update()


class RepairedByAHook(Run):
    loss = SlopeOfARoot.loss

    def build(self):
        net = make_net()
        for parameter in net.parameters():
            parameter.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return net


class SkippedByHand(Repaired):
    def update(self):
        if nn.utils.clip_grad_norm_(self.net.parameters(), 1.0).isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()


class NanLossDiscardedAfterTheNextForward(Run):
    set_to_none = True

    def build(self):
        return make_net()

    def step(self, batch):
        self.count = getattr(self, "count", 0) + 1
        loss = self.loss(*batch) * (math.nan if self.count in (2, 3, 5) else 1)
        self.optimizer.zero_grad(self.set_to_none)
        loss.backward()
        if loss.isfinite():
            self.optimizer.step()
        return loss


class NanLossZeroed(NanLossDiscardedAfterTheNextForward):
    set_to_none = False


class ScalerBacksOff(Run):
    steps = 20

    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)

    def loss(self, x, y):
        with torch.autocast("cpu", torch.float16):
            return (self.net(x) - y).pow(2).mean()


class MasksAndMinimaInBuffers(Run):
    def build(self):
        net = make_net()
        net.register_buffer("mask", torch.tensor([0, -math.inf]))
        net.register_buffer("lowest", torch.full((2,), math.inf))
        return net

    def loss(self, x, y):
        loss = (self.net(x) + self.net.mask).softmax(1).square().mean()
        self.net.lowest[0] = torch.minimum(self.net.lowest[0], loss.detach())
        return loss


class MinimumThatIsReset(Run):
    def build(self):
        net = make_net(noisy=True)
        net.register_buffer("lowest", torch.tensor(math.inf))
        return net

    def loss(self, x, y):
        self.net.lowest.fill_(math.inf if self.late else x.min())
        return super().loss(x, y)


class InfWrittenIntoABuffer(Run):
    def __init__(self):
        super().__init__()
        self.net.register_buffer("distances", torch.zeros(4, 4))
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)

    def loss(self, x, y):
        self.net.distances = torch.cdist(x, x).fill_diagonal_(math.inf if self.late else 0)
        return super().loss(x, y)


class LargeGradientsClippedByValue(InfInAdam):
    def update(self):
        nn.utils.clip_grad_value_(self.net.parameters(), 1.0)
        self.optimizer.step()


class LineSearch(Run):
    def make_optimizer(self):
        return torch.optim.LBFGS(self.net.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def step(self, batch):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss(*batch)).backward()
            return loss

        return self.optimizer.step(closure)


class SparseGradients(Run):
    def build(self):
        torch.manual_seed(0)
        return nn.Embedding(9, 1, sparse=True)

    def make_optimizer(self):
        return gw.optim.SGD(self.net, lr=0.1)

    def loss(self, x, y):
        return mse_loss(self.net(x[:, 0].abs().long()), y)


HEALTHY = [
    Run,
    Repaired,
    RepairedByTheOptimizer,
    RepairedAfterClipping,
    RepairedByAHook,
    SkippedByHand,
    ScalerBacksOff,
    MasksAndMinimaInBuffers,
    MinimumThatIsReset,
    InfWrittenIntoABuffer,
    LargeGradientsClippedByValue,
    LineSearch,
    SparseGradients,
]


def assert_blamed(blame, case):
    own = next(kind for kind in case.__mro__ if "# culprit" in inspect.getsource(kind))
    assert blame.source.endswith("# culprit") and blame.source in inspect.getsource(own), blame
    assert blame.phase == case.phase and case.reached in blame.reached, blame


@pytest.mark.parametrize("case", [*FAILING, GradientPenalty])
def test_a_failing_run_is_stopped_unharmed_and_its_replay_agrees(case):
    run = case()
    with (
        pytest.raises(gw.debug.NonFiniteError) as caught,
        gw.debug.guard(run.net, run.optimizer) as guard,
    ):
        run.train(guard)
    assert_blamed(caught.value.blame, case)
    state = [value for each in run.optimizer.state.values() for value in each.values()]
    assert all(tensor.isfinite().all() for tensor in (*run.net.state_dict().values(), *state))

    fresh = case()
    fresh.late = run.late
    again = gw.debug.replay(caught.value.path, fresh.step, optimizer=fresh.optimizer)
    assert_blamed(again, case)
    assert again.iteration == caught.value.blame.iteration == guard.iteration


@pytest.mark.parametrize("case", FAILING)
def test_a_trace_blames_the_same_line(case):
    with gw.debug.trace() as trace:
        case().train()
    assert_blamed(trace.blame, case)


@pytest.mark.parametrize("case", FAILING)
def test_a_loop_that_is_left_as_it_was_is_stopped_too(case):
    run = case()
    with pytest.raises(gw.debug.NonFiniteError) as caught, gw.debug.guard(run.net, run.optimizer):
        run.train()
    assert_blamed(caught.value.blame, case)
    fresh = case()
    fresh.late = run.late
    if case in (LogInTheLoss, InfiniteLossWithFiniteGradients):  # only the second reads its targets
        is_pair = case is InfiniteLossWithFiniteGradients
        step = fresh.step if is_pair else lambda x: fresh.step((x, None))
        assert_blamed(gw.debug.replay(caught.value.path, step, model=fresh.net), case)


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_is_not_changed_and_raises_no_alarm(case):
    (expected := case()).train()
    for is_told in (True, False):
        run = case()
        with gw.debug.guard(run.net, run.optimizer) as guard:
            run.train(guard if is_told else None)
        assert_same_bits(run.net, expected.net)
        assert guard.health.updates + guard.health.skipped == (
            3 if case is SkippedByHand else run.steps
        )
    with gw.debug.trace() as trace:
        case().train()
    assert trace.blame is None, trace.blame
    assert not list(Path().iterdir())


@pytest.mark.parametrize("is_told", [True, False])
@pytest.mark.parametrize("case", [NanLossDiscardedAfterTheNextForward, NanLossZeroed])
def test_a_nan_loss_that_the_program_discards_raises_no_alarm(case, is_told):
    run = case()
    with gw.debug.guard(run.net, run.optimizer) as guard:
        run.train(guard if is_told else None)
    assert guard.health.updates == 3


@pytest.mark.parametrize("is_told", [True, False])
def test_a_skipped_batch_that_has_ruined_a_buffer_is_caught(is_told):
    def step(batch):
        run.optimizer.zero_grad()
        if (loss := run.loss(*batch)).isfinite():
            loss.backward()
            run.optimizer.step()

    run, batches = Run(), make_batches(4, 4, 4)
    batches[1][0][3, 0] = math.nan
    with pytest.raises(gw.debug.NonFiniteError, match=r"buffer 1\.running_mean") as caught:
        guard = gw.debug.guard(run.net, run.optimizer)
        for batch in batches:
            guard.run(step, batch) if is_told else step(batch)
    guard.close()
    assert (caught.value.blame.iteration, caught.value.blame.examples) == (1, (3,))


@pytest.mark.parametrize("case", [InfInABuffer, InfInAdam])
def test_the_trainer_catches_ruin_with_a_finite_loss(case):
    run = case()
    run.late = True
    trainer = make_trainer(run.net, optimizer=run.optimizer)
    trainer.set_loss(run.loss)
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        trainer.train(1, make_batches(4, 4), lambda x: x)
    assert case.reached in caught.value.blame.reached and caught.value.path.is_file()


@pytest.mark.parametrize("case", [MinimumThatIsReset, InfWrittenIntoABuffer])
def test_the_trainer_allows_a_buffer_that_holds_inf_on_purpose(case):
    (expected := case()).train()
    run = case()

    def batches():
        for index, batch in enumerate(make_batches(*[4] * run.steps)):
            run.late = index >= 3
            yield batch

    trainer = make_trainer(run.net, optimizer=run.optimizer)
    trainer.set_loss(run.loss)
    trainer.train(1, batches, lambda x: x)
    assert_same_bits(run.net, expected.net)


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize("error", [AssertionError, SystemExit])
@pytest.mark.parametrize("is_told", [False, True])
def test_the_programs_own_check_gets_a_blame(is_told, error, after_backward):
    def step(batch):
        run.optimizer.zero_grad()
        loss = run.loss(*batch)
        if after_backward:
            loss.backward()
        if not math.isfinite(loss.item()):
            raise error("It diverged.")
        if not after_backward:
            loss.backward()
        run.optimizer.step()

    run = LogInTheLoss()
    run.step = step
    with pytest.raises(error) as caught, gw.debug.guard(run.net, run.optimizer) as guard:
        run.train(guard if is_told else None)
    assert caught.value.blame.source.endswith("# culprit") and caught.value.path.is_file()


@pytest.mark.parametrize("training", [False, True])
def test_a_batch_that_never_went_backward_is_not_taken_for_the_failing_one(training):
    def loss_of(batch):
        return (net(batch[0]) * batch[1].sqrt()).mean()  # culprit

    net, x = make_net(), torch.ones(2, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with pytest.raises(gw.debug.NonFiniteError) as caught, gw.debug.guard(net, optimizer):
        net.train(training)
        loss = loss_of((x * math.nan, torch.ones(2, 1)))
        assert not training or loss.isnan()
        net.train()
        loss_of((x, torch.tensor([[1.0], [-1.0]]))).backward()
        optimizer.step()
    for blame in caught.value.blame, gw.debug.replay(caught.value.path, loss_of):
        assert (blame.operation, blame.examples, blame.iteration) == ("aten.sqrt", (1,), training)


def test_a_model_is_blamed_on_its_call_even_if_only_its_parts_are_called():
    for whole in (True, False):
        net = make_net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with pytest.raises(gw.debug.NonFiniteError, match="nan at iteration 2") as caught:
            guard = gw.debug.guard(net if whole else nn.ModuleList([net]), optimizer)
            for value in (1.0, 2.0, math.nan):
                outputs = net(torch.full((2, 4), value))  # culprit
                outputs.mean().backward()
                optimizer.step()
        guard.close()
        assert caught.value.blame.source.endswith("# culprit")


def test_harm_that_no_gradient_announces_is_found_on_closing():
    run = Run()
    guard = gw.debug.guard(run.net, run.optimizer, directory=None)
    run.train(guard)
    run.optimizer.state[run.net[0].weight]["exp_avg_sq"].fill_(math.inf)
    with pytest.raises(gw.debug.NonFiniteError, match=r"exp_avg_sq for 0\.weight") as caught:
        guard.close()
    assert caught.value.path is None and "scaler.step" in caught.value.blame.source


def test_an_error_that_a_nan_causes_gets_a_blame_and_a_file():
    run = Run()
    run.loss = lambda x, y: binary_cross_entropy((run.net(x) - 9).sqrt(), y.sigmoid())
    with pytest.raises(RuntimeError) as caught, gw.debug.guard(run.net, run.optimizer) as guard:
        run.train(guard)
    assert caught.value.blame.operation == "aten.sqrt" and caught.value.path.is_file()


def test_an_unrelated_error_keeps_the_accumulated_gradients():
    def step(batch):
        if batch is None:
            raise RuntimeError("The server has gone.")
        run.loss(*batch).backward()

    run = Run()
    with gw.debug.guard(run.net, run.optimizer) as guard:
        guard.run(step, make_batches(4)[0])
        before, gradient = copy.deepcopy(run.net), run.net[0].weight.grad.clone()
        with pytest.raises(RuntimeError) as caught:
            guard.run(step, None)
    assert not vars(caught.value) and run.net[0].weight.grad.equal(gradient)
    assert_same_bits(run.net, before)


@pytest.mark.parametrize("by_trainer", [False, True])
def test_a_nan_that_needs_compiling_says_so(by_trainer):
    def faulty_backend(graph, _):
        return lambda *inputs: [output * math.nan for output in graph(*inputs)]

    run = Run()
    squash = torch.compile(lambda x: x.tanh(), backend=faulty_backend)
    run.loss = lambda x, y: mse_loss(squash(run.net(x)), y)
    with pytest.raises(gw.debug.NonFiniteError, match=r"not under torch\.compile"):
        if by_trainer:
            make_trainer(run.net).train(1, make_batches(4), lambda x: squash(run.net(x)))
        else:
            with gw.debug.guard(run.net, run.optimizer) as guard:
                run.train(guard)


@pytest.mark.parametrize("part", ["wrapper", "inner", "loss", "checkpoint"])
def test_an_unchanged_loop_may_compile_or_checkpoint(part):
    def trained(is_guarded):
        net, loss_fn = make_net(noisy=True), lambda a, b: (a - b).square().mean()
        model = torch.compile(net, backend="eager") if part in ("wrapper", "inner") else net
        loss_fn = torch.compile(loss_fn, backend="eager") if part == "loss" else loss_fn
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        guard = is_guarded and gw.debug.guard(net if part == "inner" else model, optimizer)
        for x, y in make_batches(4, 4, 4):
            optimizer.zero_grad()
            outputs = checkpoint(net, x, use_reentrant=False) if part == "checkpoint" else model(x)
            loss_fn(outputs, y).backward()
            optimizer.step()
        return net, guard

    net, guard = trained(True)
    assert not torch.overrides.has_torch_function([net[0].weight])
    guard.close()
    assert (guard.iteration, guard.health.updates) == (2, 3)
    assert_same_bits(net, trained(False)[0])


def test_copies_of_a_guarded_model_are_not_guarded_and_closing_leaves_nothing():
    run, step = Run(), torch.amp.GradScaler.step
    with gw.debug.guard(run.net, run.optimizer) as guard:
        for twin in copy.deepcopy(run.net), pickle.loads(pickle.dumps(run.net)):
            twin(torch.ones(2, 4))
    run.train()
    assert (guard.iteration, guard.health.updates) == (-1, 0)
    assert torch.amp.GradScaler.step is step


def test_misuse_is_explained():
    run = Run()
    with pytest.raises(gw.GradwoodError, match="and then its optimizer"):
        gw.debug.guard(run.optimizer, run.net)
    with pytest.raises(gw.GradwoodError, match="none of the model's"):
        gw.debug.guard(make_net(), run.optimizer)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_trains_as_it_does_by_hand_and_is_checked():
    (expected := Run()).train()
    run = Run()
    run.net = torch.jit.script(run.net)
    with gw.debug.guard(run.net, run.optimizer):
        run.train()
    torch.testing.assert_close(run.net.state_dict(), expected.net.state_dict())

    run = Run()
    net = torch.jit.script(run.net)
    trainer = make_trainer(net, gw.loop.Checkpoint("run"), optimizer=run.optimizer)
    trainer.train(1, make_batches(*[4] * run.steps))
    torch.testing.assert_close(net.state_dict(), expected.net.state_dict())
    with pytest.raises(gw.debug.NonFiniteError, match="running_var"):
        trainer.train_step((torch.randn(4, 4) * 1e21, torch.ones(4, 1)))
