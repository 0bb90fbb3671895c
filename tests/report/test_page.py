"""The report's files, and its plots as they are drawn."""

import itertools

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.text import Text

from tests.support.commands import call
from tests.support.results import (
    NO_GPU,
    around,
    case,
    gpu_run,
    large_grid,
    result,
    save,
    scaling_run,
)
from trainsweep import suite
from trainsweep.analysis.pooling import columns
from trainsweep.plan.axes import Change
from trainsweep.report import page
from trainsweep.report.plots.figure import BASELINE, COLOURS, style
from trainsweep.result.read import read_results

HOSTILE = "_$\\frac{$ <img src=x onerror=alert(1)> </script>"


def plots_of(*machines):
    with style():
        return {p.name: p for _, found in page._sections(machines, {}) for p in found}


def texts_of(plot):
    return [text.get_text() for text in plot.figure.findobj(Text)]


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
        lambda: [scaling_run()],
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


def test_the_best_case_in_the_plots_is_the_one_that_the_opening_advises():
    plots = plots_of(result(*gpu_run()))
    assert "#1 (best case): #2 + sleep_on_sync" in texts_of(plots["ranking"])
    assert plots["ladder"].figure.axes[0].patches[-1].get_width() == pytest.approx(107_100)
    assert plots["timeline"].caption.endswith("fused_optimizer, cuda_graph, sleep_on_sync.")


def test_a_colour_keeps_its_meaning_from_plot_to_plot():
    plots = plots_of(result(*gpu_run(), label="A"), result(*gpu_run(), label="B"))
    meant = {
        17_000: BASELINE,
        107_100: COLOURS[Change.SPEED],
        175_000: COLOURS[Change.PRECISION],
        30_000: COLOURS[Change.LEARNING],
    }
    for name, shown in (("machines", 4), ("ranking", 4), ("ladder", 2)):
        bars = plots[name].figure.axes[0].patches
        drawn = {(round(bar.get_width()), to_hex(bar.get_facecolor()).upper()) for bar in bars}
        assert {pair for pair in drawn if pair[0] in meant} <= meant.items()
        assert len(drawn & meant.items()) == shown
    lines = plots["timeline"].figure.axes[0].lines
    assert [line.get_color() for line in lines] == [BASELINE, COLOURS[Change.SPEED]]


def test_a_cpu_gets_no_gpu_panel_and_a_gpu_says_what_was_not_read():
    plots = plots_of(*read_results([suite.ROOT / "results" / "reference" / "cpu.json"]))
    assert [len(plots[name].figure.axes) for name in ("timeline", "trade-offs")] == [1, 2]
    assert not [
        t for plot in plots.values() for t in texts_of(plot) if "GPU" in t or "missing" in t
    ]
    assert "timeline" not in plots_of(result(case(around(9)), machine=NO_GPU))
    timeline = {"seconds": [0.2], "cpu_cores": [1]}
    plot = plots_of(result(case(around(9), timeline=timeline)))["timeline"]
    assert (len(plot.figure.axes), "Not read: GPU utilisation." in plot.caption) == (1, True)


def test_plots_say_what_is_counted():
    cases = [entry | {"readings": entry["readings"] | {"unit": "token"}} for entry in gpu_run()]
    plots = plots_of(result(*cases, label="A"), result(*cases, label="B"))
    said = {name: " ".join([plot.caption, *texts_of(plot)]) for name, plot in plots.items()}
    assert not [name for name, text in said.items() if "sample" in text.lower()]
    assert all(
        "Tokens per second" in said[n] for n in ("machines", "ranking", "ladder", "heat-map")
    )


@pytest.mark.parametrize("naming", ['<a href="09-ladder.png">', '<figure id="09-ladder">'])
def test_each_plot_is_saved_twice_and_only_stale_ones_are_removed(tmp_path, naming):
    path, out = save(tmp_path / "r.json", case(around(9)), machine=NO_GPU), tmp_path / "out"
    assert call("report", path, "--out", out).returncode == 0
    with (out / "index.html").open("a") as file:
        file.write(naming)
    for name in ("09-ladder.png", "09-ladder.svg", "mine.png"):
        (out / name).touch()
    assert call("report", path, "--out", out).returncode == 0
    assert {file.name for file in out.iterdir()} == {
        "index.html",
        "01-ranking.png",
        "01-ranking.svg",
        "mine.png",
    }


@pytest.mark.parametrize("text", [b"<title>My site</title>", b"", b"\xff trainsweep report"])
def test_a_page_that_is_not_ours_is_left_alone(tmp_path, text):
    path, out = save(tmp_path / "r.json", case(around(9))), tmp_path / "site"
    out.mkdir()
    (out / "index.html").write_bytes(text)
    done = call("report", path, "--out", out)
    assert done.returncode == 2
    assert f"{out / 'index.html'}: it is not a trainsweep report" in done.stderr
    assert [(file.name, file.read_bytes()) for file in out.iterdir()] == [("index.html", text)]
