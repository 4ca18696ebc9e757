"""The health page, and the record behind it."""

import html
import json
import math
import os
import re
import shutil
import subprocess

import pytest

torch = pytest.importorskip("torch")

from nets.kit import make_batches, make_net, make_trainer  # noqa: E402

import gradwood as gw  # noqa: E402
from gradwood.debug.health.history import MAX_SPANS  # noqa: E402

NAME = "<script>document·title='run'</script>"
MEASURE = """
onload = () => {
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, root = page.documentElement;
    return {
      overflow: root.scrollWidth - root.clientWidth,
      text: page.body.innerText,
      active: page.querySelectorAll("script, img, link, iframe, object").length,
      lines: [...page.querySelectorAll("svg")].map(
        svg => svg.querySelector("polyline").getBBox().width),
    };
  }));
};
"""


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_the_counts_match_a_hand_written_loops():
    net, batches, norms = make_net(), make_batches(*[4] * 12), []
    optimizer = torch.optim.SGD(net[0].parameters(), 0.1)
    with gw.debug.guard(net, optimizer) as guard:
        for x, y in batches:
            net.zero_grad()
            torch.nn.functional.mse_loss(net(x), y).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), 4).item())
            optimizer.step()
    other = make_net()
    optimizer = torch.optim.SGD(other[0].parameters(), 0.1)
    trainer = make_trainer(other, optimizer=optimizer, max_grad_norm=4, on_nonfinite="skip")
    trainer.train(1, [*batches, (batches[0][0] * math.nan, batches[0][1])])

    assert 0 < (clipped := sum(norm > 4 for norm in norms)) < 12
    for health, skipped in (guard.health, 0), (trainer.health, 1):
        assert (health.updates, health.clipped, health.skipped) == (12, clipped, skipped)
        assert health.unmoved == ["2.weight", "2.bias"]
    losses = [[span.loss_sum for span in it.health._spans[:12]] for it in (guard, trainer)]
    assert losses[0] == pytest.approx(losses[1])
    recorded = [math.hypot(*span.norms) for span in trainer.health._spans[:12]]
    assert recorded == pytest.approx(norms, rel=1e-5)


def test_a_long_run_takes_bounded_memory_and_keeps_its_spikes(tmp_path):
    weight = torch.ones(1, requires_grad=True)
    health = gw.debug.Health(lambda: {"weight": weight})
    health.write(tmp_path / "page.html")
    assert "no update yet" in (tmp_path / "page.html").read_text("utf-8")
    for iteration in range(3000):
        health.add_loss(iteration, iteration)
        health.add_update(iteration, [weight], [1e6 if iteration == 1234 else 1.0], False)
    spans = health._spans
    assert len(spans) <= MAX_SPANS + 1 and max(span.norms[0] for span in spans) == 1e6
    assert sum(span.loss_sum for span in spans) == sum(range(3000))


def test_a_failed_runs_page_reads_well_on_a_phone_and_a_desk(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    net = torch.nn.ModuleDict({"body": make_net(), NAME: torch.nn.Linear(1, 1)})
    batches = [*make_batches(*[4] * 110), (torch.full((4, 4), math.nan), torch.ones(4, 1))]
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        make_trainer(net, max_grad_norm=1).train(1, batches, net["body"])
    page = html.escape(caught.value.path.with_suffix(".html").read_text("utf-8"))
    frames = "".join(f'<iframe width="{w}" srcdoc="{page}"></iframe>' for w in (360, 1200))
    harness = tmp_path / "harness.html"
    harness.write_text(f'<meta charset="utf-8"><script>{MEASURE}</script>{frames}', "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [chromium, *flags, "--dump-dom", harness.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    phone, desk = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))

    for view in phone, desk:
        assert view["overflow"] == view["active"] == 0
        for text in f"{NAME}.bias", "loss is nan at step 110", "aten.addmm", "body.0", "skipped":
            assert text in view["text"]
        assert len(view["lines"]) == 5 and min(view["lines"]) > 150
