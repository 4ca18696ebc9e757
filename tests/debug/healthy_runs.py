"""Small runs that are healthy, although they hold NaN, Inf or unusual tensors."""

import copy
import math

import torch
import torch.nn.functional as F
from debug.failing_runs import batch, net, update
from torch import nn
from torch.utils.checkpoint import checkpoint

RUNS = {}


def healthy(run):
    RUNS[run.__name__] = run
    return run


@healthy
def masked_classes_and_top_k():
    model = net(5)
    logits = model(batch())
    logits = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -math.inf) / 0.7
    update(model, F.cross_entropy(logits, logits.argmax(-1)))


@healthy
def mask_made_by_log():
    model = net()
    scores = model(batch()) + torch.tensor([0.5, 0.0, 0.5]).log()
    update(model, scores.softmax(-1).square().sum() + scores.logsumexp(-1).sum())


@healthy
def masks_of_the_lowest_float_overflow():
    model = net()
    lowest = torch.tensor([0, 0, torch.finfo().min])
    update(model, (model(batch()) + lowest + lowest).softmax(-1).square().sum())


@healthy
def empty_row_is_filled_afterwards():
    model = net()
    empty = torch.arange(6)[:, None] == 0
    weights = model(batch()).masked_fill(empty, -math.inf).softmax(-1)
    update(model, weights.masked_fill(empty, 0).square().sum())


@healthy
def inverse_degree_of_an_isolated_node():
    model = net()
    scale = torch.arange(6.0).pow(-0.5)
    scale[scale == math.inf] = 0
    update(model, (scale[:, None] * model(batch())).sum())


@healthy
def running_minimum_from_a_filled_start():
    model, best = net(), torch.empty(6, 3).fill_(math.inf)
    for _ in range(2):
        best = torch.minimum(best, model(batch()))
    update(model, best.mean())


@healthy
def nearest_neighbour_beside_an_infinite_diagonal():
    model = net()
    h = model(batch())
    distances = torch.cdist(h, h).clone()
    distances.fill_diagonal_(math.inf)
    update(model, distances.min(-1).values.mean() + h.norm(p=math.inf))


@healthy
def missing_values_are_imputed():
    model, x = net(), batch()
    x[0, 0] = math.nan
    x = torch.where(x.isnan(), x.nanmean(0), x)
    update(model, model(x).sum())


@healthy
def metric_is_nan_but_only_logged():
    model = net()
    for _ in range(2):
        h = model(batch())
        assert math.isnan(((h > 100).sum() / (h > 200).sum()).item())
        update(model, h.masked_fill(torch.eye(6, 3).bool(), -math.inf).logsumexp(-1).sum())


@healthy
def bad_batch_is_skipped_before_backward():
    model = net()
    for x in (batch() / 0, batch()):
        loss = model(x).sum()
        if loss.isfinite():
            update(model, loss)


@healthy
def bad_gradients_are_noticed_and_skipped():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for scale in (3e38, 1.0):
        optimizer.zero_grad()
        h = model(batch())
        ((h - h.detach()).sum() * scale).backward()
        if all(p.grad.isfinite().all() for p in model.parameters()):
            optimizer.step()


@healthy
def bad_gradients_are_noticed_outside_pytorch():
    model = net()
    (model(batch()) * 0).sqrt().sum().backward()
    assert math.isnan(model[0].bias.grad.detach().tolist()[0])
    model.zero_grad()


@healthy
def bad_gradients_are_repaired():
    model = net()
    (model(batch()) * 0).sqrt().sum().backward()
    for parameter in model.parameters():
        parameter.grad.nan_to_num_(0, 0, 0)
    torch.optim.Adam(model.parameters()).step()


@healthy
def relu_stops_an_infinite_slope():
    model = net()
    update(model, model(batch()).relu().sqrt().sum())


@healthy
def forbidden_transitions_in_a_parameter():
    model = nn.Linear(4, 3)
    with torch.no_grad():
        model.bias[1] = -math.inf
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        update(model, model(batch()).logsumexp(-1).sum(), optimizer)


@healthy
def initialiser_passes_through_infinity():
    model = net()
    with torch.no_grad():
        model[0].weight.fill_(1).erfinv_().clamp_(-2, 2)
    update(model, copy.deepcopy(model)(batch()).sum())


def _scaled_steps(loss_of, steps, init_scale, **options):
    model, scaler = net(), torch.amp.GradScaler("cpu", init_scale=init_scale)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(batch()).float().square().sum()
            scaler.scale(loss_of(loss, model, scaler)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < init_scale


@healthy
def scaler_skips_the_last_step():
    _scaled_steps(lambda loss, *_: loss, 2, 2.0**30)


@healthy
def scaler_with_a_fused_optimizer():
    _scaled_steps(lambda loss, *_: loss, 6, 2.0**17, fused=True)


@healthy
def scaler_overflows_the_loss_itself():
    _scaled_steps(lambda loss, *_: loss + 100, 2, 2.0**127)


@healthy
def scaler_with_a_gradient_penalty():
    def penalised(loss, model, scaler):
        slopes = torch.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
        return loss + sum((slope / scaler.get_scale()).square().sum() for slope in slopes)

    _scaled_steps(penalised, 2, 2.0**30)


@healthy
def checkpoint_returns_masked_scores():
    model = net()

    def block(x):
        return model(x).masked_fill(torch.eye(6, 3).bool(), -math.inf)

    scores = checkpoint(block, batch().requires_grad_(), use_reentrant=True)
    update(model, scores.logsumexp(-1).sum())


@healthy
def gradient_argument_leaves_out_missing_rows():
    y = torch.tensor([1.0, math.nan, 2.0])
    residual = net()(batch()) - y
    residual.backward(y.isfinite().float().expand(6, 3))


@healthy
def ctc_with_zero_infinity():
    model = net()
    log_p = model(batch()).log_softmax(-1).reshape(3, 2, 3)
    targets = torch.tensor([[1, 2, 1], [1, 1, 1]])
    update(model, F.ctc_loss(log_p, targets, [3, 3], [2, 3], zero_infinity=True))


@healthy
def recurrent_and_convolutional_layers():
    model = nn.ModuleList([nn.LSTM(4, 4), nn.GRU(4, 4), nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2)])
    packed = nn.utils.rnn.pack_sequence([batch(), batch()[:3]])
    h, _ = nn.utils.rnn.pad_packed_sequence(model[1](model[0](packed)[0])[0])
    update(model, F.max_pool1d(model[3](model[2](h)), 2, padding=1).square().sum())


@healthy
def encoder_on_its_fast_path():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    padding = torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        model(batch().reshape(2, 3, 4), src_key_padding_mask=padding)


@healthy
def unusual_tensors():
    x = batch()
    x[0, 0] = math.nan
    x.to_sparse() * 2 + x.to_sparse()
    x.to_sparse_csr() * 2
    x.to_mkldnn().relu().to_dense()
    x.to(torch.float8_e4m3fn).float() + x.to(torch.float8_e5m2).float()
    x.cfloat().conj() * torch.complex(x, x).sum(0)
    torch.nested.nested_tensor([x, x[:2]]).relu() * 2
    torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).relu() * 2
    torch.empty(3, device="meta").exp()
    torch.empty(0, 3).log().sum(0)
    torch.quantize_per_tensor(batch(), 0.1, 0, torch.qint8).dequantize()
    torch.full((4,), 60000.0).half().abs()
    torch.cond(batch().sum() > 0, torch.sin, torch.cos, (x,))
    torch.autograd.functional.jacobian(torch.sin, batch()[0], vectorize=True)
    torch.func.jacfwd(torch.sin)(batch()[0])
    torch.func.hessian(lambda v: v.sin().sum())(batch()[0])
    torch.cat([x.log(), x]).view(torch.float64) + 1
    torch.cat([x.log(), x]).resize_(100)[:4] + 1
