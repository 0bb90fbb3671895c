import itertools
import shutil
from importlib.util import find_spec

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from tests.support.commands import call
from tests.support.needs import require
from tests.support.results import around, case, gpu_run, large_grid, result, save
from trainsweep.analysis.pooling import columns
from trainsweep.report import page
from trainsweep.report.answer import answer
from trainsweep.report.plots.figure import style

HOSTILE = "_$\\frac{$ <img src=x onerror=alert(1)> </script>"


def on_devices(count):
    each = {"solo_step_seconds_each": (0.1,) * count, "gpu_utilization_each": (90,) * count}
    cell = {"parallel": "ddp", "devices": count}
    return case(around(90 * count), cell, devices_used=count, **each)


def drawn_texts(figure):
    canvas, texts, draw = FigureCanvasAgg(figure), [], Text.draw
    canvas.draw()

    def note(text, renderer):
        if text.get_visible() and text.get_text().strip():
            texts.append((text.get_text(), text.get_window_extent(renderer).padded(-1)))
        draw(text, renderer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", note)
        figure.set_layout_engine("none")
        canvas.draw()
    return texts


@pytest.mark.parametrize(
    "machines",
    [
        lambda: [result(case([100]))],
        lambda: [result(case(around(100)), *(on_devices(count) for count in (1, 2, 8)))],
        lambda: [result(*large_grid(), label=HOSTILE * 2)],
        lambda: (
            [result(*gpu_run(), label="a")]
            + [result(case(around(n)), label=f"{HOSTILE} {n}") for n in range(1, 6)]
        ),
    ],
    ids=["1 case", "scaling", "300 cases", "6 files"],
)
def test_no_label_overlaps_another_or_is_cut(machines):
    with style():
        plots = [plot for _, found in page._sections(columns(machines()), {}) for plot in found]
        assert plots
        for plot in plots:
            texts = drawn_texts(plot.figure)
            frame = plot.figure.bbox
            assert not [
                t for t, box in texts if not (frame.contains(*box.min) and frame.contains(*box.max))
            ]
            pairs = itertools.combinations(texts, 2)
            assert not [(plot.name, a[0], b[0]) for a, b in pairs if a[1].overlaps(b[1])]


def test_the_answer_is_three_sentences():
    first, why, more = answer([result(*gpu_run(), label="A")], {})
    assert "6.30× as fast as its baseline" in first
    assert why.startswith("The baseline waits for its data: the GPU is 22% busy")
    assert "other precision reaches 10.3×" in more
    tie = answer([result(*gpu_run(), label="A"), result(*gpu_run(0.5, 1.001), label="B")], {})
    assert "within the noise of A" in tie[0]
    assert len(answer([result(case("failed"))], {})) == 3


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    cases = case(around(900)), case(around(10_000), {"amp": "bf16"}), case("failed", {"tf32": True})
    save(folder / "r.json", *cases, label=HOSTILE)
    (folder / "out").mkdir()
    (folder / "out" / "index.html").write_text('<a href="09-ladder.png">')
    for name in ("09-ladder.png", "mine.png"):
        (folder / "out" / name).touch()
    assert call("report", folder / "r.json", "--out", folder / "out").returncode == 0
    return folder / "out"


def test_each_plot_is_saved_twice_and_only_stale_ones_are_removed(report):
    pngs, svgs = ({path.stem for path in report.glob(f"*.{kind}")} for kind in ("png", "svg"))
    assert pngs - svgs == {"mine"}
    assert "This reading is missing." in next(report.glob("*timeline.svg")).read_text()


def test_the_page_works_offline_in_a_browser(report, tmp_path):
    require(find_spec("playwright"), "needs the dev extra")
    from playwright import sync_api as playwright

    require(
        (chromium := shutil.which("chromium") or shutil.which("google-chrome")),
        "needs Chromium on PATH",
    )
    alone = shutil.copy(report / "index.html", tmp_path)
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        trouble = []
        for event in ("pageerror", "dialog", "console", "requestfailed"):
            tab.on(event, lambda what: trouble.append(what))
        tab.goto(f"file://{alone}")

        def rates():
            return tab.locator("#cases tbody tr:visible td:nth-child(4)").all_inner_texts()

        assert HOSTILE in tab.inner_text("#answer")
        assert (
            tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
        )
        tab.click("#cases button:text('Samples/s')")
        assert rates() == ["10,000", "900", "n/a"]
        tab.click("#cases button:text('Samples/s')")
        assert rates() == ["900", "10,000", "n/a"]
        tab.fill("#filter", "BF16 ok")
        assert (rates(), tab.inner_text("#count")) == (["10,000"], "1 of 3 cases")
        assert not trouble
