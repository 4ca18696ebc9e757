"""The report of a real training run, laid out by Chromium."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import gradwood as gw

NAMES = ["<script>document.title='run'</script>", 'a"b', "$x^2$", "收入", "=1+1", "long_" * 30]
CLASSES = ["<img src=x>", "$\\frac{$", "收&amp;入"]

# The report runs no script, so a page around it does the measuring.
MEASURE = """
const measure = frame => {
  const page = frame.contentDocument, style = node => frame.contentWindow.getComputedStyle(node);
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    text: page.body.innerText,
    active: page.querySelectorAll("script, img, link, iframe, object").length,
    chartWidths: [...page.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect().width),
    background: style(page.body).backgroundColor,
    inks: [style(page.body).color, style(page.querySelector("svg text")).fill],
  };
};
onload = () => {
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(measure));
};
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    rng = np.random.default_rng(0)
    table = {name: rng.normal(size=300) for name in NAMES}
    table[NAMES[0]] = rng.choice(CLASSES, 300).tolist()
    signal = table["$x^2$"] + table["收入"] + (np.array(table[NAMES[0]]) == CLASSES[0])
    table["</title><b>y"] = [CLASSES[index] for index in np.digitize(signal, [-0.5, 1])]
    path = tmp_path_factory.mktemp("report") / "report.html"
    gw.fit(table, "</title><b>y", set={"rounds": 20}, report=path)
    return path.read_text(encoding="utf-8")


def test_the_page_refers_to_nothing_outside_itself(page):
    tags = "".join(re.findall(r"<[^>]*>", page))
    assert not re.search(r"src=|https?:|href=\"[^#]|url\([^#]", tags)
    assert "@import" not in page
    ids = re.findall(r' id="([^"]*)"', tags)
    assert len(ids) == len(set(ids))


def luminance(colour):
    channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
    return ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05


@pytest.mark.parametrize("dark", [False, True])
def test_it_reads_well_on_a_phone_and_a_desk(page, dark, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    frames = [f'<iframe width="{w}" srcdoc="{html.escape(page)}"></iframe>' for w in (360, 1200)]
    harness = tmp_path / "harness.html"
    harness.write_text(
        '<!DOCTYPE html><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        f"<script>{MEASURE}</script>{''.join(frames)}",
        encoding="utf-8",
    )
    command = [
        chromium,
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--blink-settings=preferredColorScheme={0 if dark else 1}",
        "--dump-dom",
        harness.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    views = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))

    assert len(views) == 2
    for view in views:
        assert view["overflow"] == 0
        assert view["active"] == 0
        for text in [*NAMES, *CLASSES, "Predicting </title><b>y", "constant guess", "ROC curve"]:
            assert text in view["text"]
        assert len(view["chartWidths"]) >= 5
        assert min(view["chartWidths"]) > 250
        background = luminance(view["background"])
        assert (background < 0.2) == dark
        for ink in map(luminance, view["inks"]):
            assert max(ink, background) / min(ink, background) > 4.5
