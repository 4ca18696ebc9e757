"""Small runs that go wrong. Each names its phase, and marks the line to blame."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

RUNS = {}


def fails(phase, hint=""):
    def register(run):
        RUNS[run.__name__] = (run, phase, hint)
        return run

    return register


def net(outputs=3):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def batch():
    return torch.randn(6, 4)


def update(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


@fails("forward", "logarithm")
def log_of_negative_in_place():
    model = net()
    h = model(batch()).clone()
    h.log_()  # culprit
    update(model, h.mean())


@fails("forward", "averages over nothing")
def mean_of_empty_selection():
    model = net()
    h = model(batch())
    positives = h[h > 100].mean()  # culprit
    update(model, h.mean() + positives)


@fails("forward", "averages over nothing")
def every_target_ignored():
    model = net()
    loss = F.cross_entropy(model(batch()), torch.full((6,), -100))  # culprit
    update(model, loss)


@fails("forward", "one value")
def deviation_of_one_sample():
    model = net()
    h = model(batch()[:1])
    spread = h.std(0)  # culprit
    update(model, (h / (spread + 1e-8)).sum())


@fails("forward", "written on purpose")
def entropy_of_masked_logits():
    model = net()
    logits = model(batch()).masked_fill(torch.tensor([False, True, False]), -math.inf)
    log_p = logits.log_softmax(-1)
    terms = log_p.exp() * log_p  # culprit
    update(model, terms.sum())


@fails("forward", "written on purpose")
def mask_made_by_multiplying():
    model = net()
    bias = (1 - torch.tensor([1.0, 1.0, 0.0])) * -math.inf  # culprit
    update(model, (model(batch()) + bias).softmax(-1).square().sum())


@fails("forward", "written on purpose")
def target_on_masked_class():
    model = net()
    logits = model(batch())
    logits[:, 1] = -math.inf
    loss = F.cross_entropy(logits, torch.ones(6, dtype=torch.long))  # culprit
    update(model, loss)


@fails("forward", "masked out entirely")
def empty_row_in_a_mask_made_by_log():
    model = net()
    bias = (torch.arange(18).reshape(6, 3) > 3).float().log()
    weights = (model(batch()) + bias).softmax(-1)  # culprit
    update(model, weights.square().sum())


@fails("forward", "masked out entirely")
def empty_row_in_a_bias_from_numpy():
    model = net()
    bias = np.arange(18, dtype=np.float32).reshape(6, 3)
    bias[2] = -np.inf
    scores = model(batch()) + torch.from_numpy(bias)
    weights = scores.softmax(-1)  # culprit
    update(model, weights.square().sum())


@fails("forward", "masked out entirely")
def padded_sequence_in_multihead_attention():
    model = nn.MultiheadAttention(4, 2, batch_first=True)
    x, padding = batch().reshape(2, 3, 4), torch.tensor([[False, False, True], [True] * 3])
    h, _ = model(x, x, x, key_padding_mask=padding)  # culprit
    update(model, h.sum())


@fails("forward", "logarithm")
def divergence_from_one_hot_targets():
    model = net()
    targets = F.one_hot(torch.arange(6) % 3).float()
    log_targets = targets.log()  # culprit
    update(model, (targets * (log_targets - model(batch()).log_softmax(-1))).sum())


@fails("forward", "65504")
def cast_to_half_overflows():
    model = net()
    h = model(batch()) * 1e7
    small = h.half()  # culprit
    update(model, small.float().mean())


@fails("forward", "65504")
def autocast_overflows_under_a_scaler():
    model, scaler = net(), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", dtype=torch.float16):
        h = model(batch()) * 3000
        gram = h @ h.T  # culprit
    scaler.scale(gram.float().mean()).backward()


@fails("forward", "learning rate")
def learning_rate_too_high():
    model, x = nn.Linear(4, 1), batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e3)
    for _ in range(12):
        loss = F.mse_loss(model(x), x[:, :1])  # culprit
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@fails("forward", "divisor")
def fault_beside_masked_out_labels():
    model, y = net(), torch.randn(6, 3)
    y[0, 0] = math.nan
    residual = model(batch()) - y
    relative = residual / torch.tensor([1.0, 0.0, 1.0])  # culprit
    update(model, relative[~y.isnan()].abs().mean())


@fails("forward", "logarithm")
def older_fault_is_selected_away():
    model = net()
    h = model(batch())
    harmless = (h.detach() - 100).sqrt()
    harmful = (h - 100).log()  # culprit
    both = torch.cat([harmless, harmful]) * 2
    update(model, both.sum(-1)[torch.arange(6, 12)].mean())


@fails("forward", "logarithm")
def older_fault_in_another_row_of_a_buffer():
    model = net()
    h, rows = model(batch()), torch.empty(3, 3)
    rows[0] = (h[0].detach() - 100).sqrt()
    rows[1] = (h[1] - 100).log()  # culprit
    rows[2] = -math.inf
    update(model, rows[1].sum())


@fails("forward", "divisor")
def fault_passes_through_item():
    model = net()
    weight = torch.zeros(()) / torch.zeros(())  # culprit
    update(model, model(batch()).sum() * (weight.item() + 1))


@fails("forward", "overflowed")
def infinity_passes_through_item():
    model = net()
    weight = torch.tensor(1000.0).exp()  # culprit
    update(model, model(batch()).sum() * float(weight))


@fails("forward", "before anything was written")
def parameter_never_initialised():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    weight = nn.Parameter(torch.empty(4, 3))  # culprit
    torch.use_deterministic_algorithms(before)
    (batch() @ weight).sum().backward()


@fails("forward", "logarithm")
def result_written_to_out():
    model, out = net(), torch.full((6, 3), math.nan)
    torch.log(-torch.ones(6, 3), out=out)  # culprit
    update(model, (model(batch()) * out).sum())


@fails("forward", "logarithm")
def running_statistics_are_poisoned():
    model = nn.BatchNorm1d(4)
    with torch.no_grad():
        calibration = batch().log()  # culprit
        model(calibration)
    update(model, model.eval()(batch()).sum())


@fails("forward", "too long")
def ctc_target_too_long():
    model = net()
    log_p = model(batch()).log_softmax(-1)[:2, None]
    loss = F.ctc_loss(log_p, torch.tensor([[1, 2, 1]]), [2], [3])  # culprit
    update(model, loss)


@fails("forward", "logarithm")
def loss_with_a_gradient_argument():
    losses = (net()(batch()) - 100).log()  # culprit
    losses.backward(torch.ones_like(losses))


@fails("forward", "logarithm")
def closure_of_lbfgs():
    model = net()

    def closure():
        loss = (model(batch()) - 100).log().sum()  # culprit
        loss.backward()
        return loss

    torch.optim.LBFGS(model.parameters(), max_iter=1).step(closure)


@fails("forward", "logarithm")
def teacher_under_inference_mode():
    model = net()
    with torch.inference_mode():
        targets = (net()(batch()) - 100).log()  # culprit
        targets = targets.T.reshape(-1).double()
    update(model, (model(batch()).flatten() - targets.clone()).sum())


@fails("forward", "divisor")
def complex_phase_of_zero():
    model = net(4)
    spectrum = torch.fft.rfft(model(batch()) * 0)
    phase = spectrum / spectrum.abs()  # culprit
    update(model, phase.real.sum())


@fails("backward", "±1")
def arccosine_of_one():
    model = net()
    cosine = (model(batch()) * 1e4).tanh()
    angle = cosine.acos()  # culprit
    update(model, angle.mean())


@fails("backward", "root")
def root_written_in_place_to_a_view():
    model = net()
    h = model(batch()) * 0
    h[:, 0].sqrt_()  # culprit
    total = h.sum()
    update(model, total)


@fails("backward", "root")
def fractional_power_at_zero_without_an_optimizer():
    h = net()(batch()) * 0
    root = h**0.5  # culprit
    root.sum().backward()


@fails("backward", "root")
def gradient_is_dropped_unseen():
    model = net()
    root = (model(batch()) * 0).sqrt()  # culprit
    root.sum().backward()
    model.zero_grad(set_to_none=False)
    update(model, model(batch()).sum())


@fails("backward", "torch.where")
def where_hides_a_root_of_negatives():
    model = net()
    h = model(batch())
    root = h.sqrt()  # culprit
    update(model, torch.where(h > 0, root, h).sum())


@fails("backward", "masked out entirely")
def logsumexp_of_an_empty_row():
    model = net()
    scores = model(batch()) + torch.tensor([0.0] * 5 + [-math.inf])[:, None]
    total = scores.logsumexp(-1)  # culprit
    update(model, total[:5].sum())


@fails("backward", "written on purpose")
def learned_temperature_after_the_mask():
    temperature = nn.Parameter(torch.ones(()))
    scores = batch().masked_fill(torch.eye(6, 4).bool(), -math.inf)
    scaled = scores * temperature  # culprit
    scaled.softmax(-1).square().sum().backward()


@fails("backward", "eigenvalues")
def repeated_eigenvalues():
    matrix = torch.eye(3, requires_grad=True)
    _, vectors = torch.linalg.eigh(matrix)  # culprit
    (vectors * torch.arange(9.0).reshape(3, 3)).sum().backward()


@fails("backward", "root")
def result_of_autograd_grad():
    x = torch.zeros(3, requires_grad=True)
    root = x.sqrt()  # culprit
    (gradient,) = torch.autograd.grad(root.sum(), x)
    assert gradient.isinf().all()


@fails("backward", "root")
def result_of_functional_grad():
    def loss(x):
        root = x.sqrt()  # culprit
        return root.sum()

    torch.func.vmap(torch.func.grad(loss))(torch.zeros(2, 3))


@fails("backward", "root")
def gradient_penalty_at_zero():
    model, x = net(), batch().requires_grad_()
    (slope,) = torch.autograd.grad((model(x) * 0).sum(), x, create_graph=True)
    norm = slope.square().sum(-1).sqrt()  # culprit
    update(model, (norm - 1).square().mean())


def _checkpointed(reentrant):
    model = net()

    def block(x):
        h = model(x) * 0
        root = h.sqrt()  # culprit
        return root + 1

    update(model, checkpoint(block, batch().requires_grad_(), use_reentrant=reentrant).sum())


@fails("backward", "root")
def inside_a_checkpoint():
    _checkpointed(False)


@fails("backward", "root")
def inside_a_reentrant_checkpoint():
    _checkpointed(True)


@fails("backward", "divisor")
def custom_backward_function():
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return gradient / (gradient - gradient)  # culprit

    model = net()
    update(model, Round.apply(model(batch())).sum())


@fails("backward")
def custom_backward_in_numpy():
    class Outside(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return torch.from_numpy(gradient.numpy() * np.nan)  # culprit

    model = net()
    update(model, Outside.apply(model(batch())).sum())


@fails("backward", "divisor")
def gradient_hook():
    model = net()
    h = model(batch())
    h.register_hook(lambda gradient: gradient / gradient.std())  # culprit
    update(model, h.sum())


@fails("backward", "root")
def sparse_gradients():
    model = nn.Embedding(5, 3, sparse=True)
    root = (model(torch.tensor([1, 2])) * 0).sqrt()  # culprit
    root.sum().backward()
    torch.optim.SparseAdam(model.parameters()).step()


@fails("backward", "scale has fallen")
def scaler_hides_a_real_fault():
    model, scaler = net(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        root = (model(batch()) * 0).sqrt()  # culprit
        scaler.scale(root.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@fails("optimizer", "divisor")
def adam_without_epsilon():
    model = nn.Embedding(5, 3)
    model(torch.tensor([1])).sum().backward()
    torch.optim.Adam(model.parameters(), eps=0).step()  # culprit


@fails("optimizer")
def fused_adam_without_epsilon():
    model = nn.Embedding(5, 3)
    model(torch.tensor([1])).sum().backward()
    torch.optim.Adam(model.parameters(), eps=0, fused=True).step()  # culprit


@fails("optimizer")
def schedule_gives_an_infinite_rate():
    model = net()
    model(batch()).sum().backward()
    torch.optim.SGD(model.parameters(), lr=math.inf).step()  # culprit


@fails("optimizer", "divisor")
def normalised_update_by_hand():
    model = net()
    (model(batch()) * 0).sum().backward()
    for parameter in model.parameters():
        direction = parameter.grad / parameter.grad.norm()  # culprit
        parameter.data -= 0.1 * direction


@fails("optimizer", "divisor")
def update_that_replaces_the_data():
    model = net()
    for _ in range(2):
        (model(batch()) * 0).sum().backward()
        for parameter in model.parameters():
            direction = parameter.grad / parameter.grad.norm()  # culprit
            parameter.data = parameter.data - 0.1 * direction


@fails("optimizer", "divisor")
def last_update_replaces_the_data_of_a_model_that_is_then_freed():
    model = net()
    (model(batch()) * 0).sum().backward()
    for parameter in model.parameters():
        parameter.data = parameter.data - parameter.grad / parameter.grad.norm()  # culprit


@fails("input", "already")
def missing_cell_behind_a_loader():
    model, x = net(), np.ones((6, 4))
    x[4, 1] = np.nan
    for (rows,) in DataLoader(TensorDataset(torch.from_numpy(x)), batch_size=2, shuffle=True):
        rows = rows.float().contiguous()
        rows.mean().item()  # only logged
        h = model(rows)  # culprit
        update(model, h.sum())


@fails("input", "already")
def infinite_feature_that_tanh_hides():
    model, x = net(), batch()
    x[2, 1] = math.inf
    scaled = x / 2  # culprit
    update(model, model(scaled).sum())


@fails("input", "already")
def feature_filled_with_infinity():
    model, x = net(), batch()
    x[2, 1].fill_(math.inf)
    scaled = x / 2  # culprit
    update(model, model(scaled).sum())


@fails("input", "already")
def features_logged_in_numpy():
    model, x = net(), np.full((6, 4), 0.5, np.float32)
    x[1, :2] = -np.inf
    centred = torch.from_numpy(x) - 1  # culprit
    update(model, model(centred).sum())


@fails("input", "already")
def missing_labels_masked_by_multiplying():
    model, y = net(), torch.randn(6, 3)
    y[0, 0] = math.nan
    residual = model(batch()) - y  # culprit
    update(model, (residual * ~y.isnan()).sum())


@fails("input", "already")
def missing_labels_selected_too_late():
    model, y = net(), torch.randn(6, 3)
    y[0, 0] = math.nan
    residual = model(batch()) - y  # culprit
    update(model, residual.square()[~y.isnan()].sum())


@fails("input", "already")
def bad_feature_beside_a_harmless_log():
    model, x = net(), batch()
    prior = torch.tensor([0.3, 0.0, 0.7]).log()
    x[0, 0] = math.nan
    h = model(x)  # culprit
    update(model, (h + prior).softmax(-1).square().sum())


@fails("input", "already")
def pretrained_embedding_with_a_bad_row():
    table = np.ones((4, 4), np.float32)
    table[2] = np.nan
    model, embed = net(), nn.Embedding.from_pretrained(torch.from_numpy(table))
    for tokens in ([0, 1], [1, 2]):
        h = embed(torch.tensor(tokens))  # culprit
        update(model, model(h).sum())


@fails("input", "already")
def corrupt_weights_are_loaded():
    model = net()
    weights = model.state_dict() | {"2.bias": torch.tensor([0.0, math.nan, 0.0])}
    model.load_state_dict(weights)
    h = model(batch())  # culprit
    update(model, h.sum())
