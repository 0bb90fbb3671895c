"""The report in Chromium: sent alone, offline, at a desktop's width and a phone's."""

import base64
import re
import shutil
from importlib.util import find_spec

import pytest

from tests.support.needs import require
from tests.support.results import (
    GRAPH,
    NO_GPU,
    TUNED,
    around,
    case,
    gpu_run,
    large_grid,
    on_gpu,
    result,
    save_foreign,
    scaling_run,
    suite_run,
)
from trainsweep.analysis.ranking import rank
from trainsweep.analysis.scaling import curves
from trainsweep.report.page import write_report
from trainsweep.result.read import parse_result, read_results

HOSTILE = "_$\\frac{$ <img src=x onerror=alert(1)> </script> ' \""
PHONE = 360


@pytest.fixture(scope="module")
def browser():
    require(find_spec("playwright"), "needs the dev extra")
    from playwright import sync_api as playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    require(chromium, "needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def show(browser, tmp_path_factory):
    """Opens the machines' index.html, without the files beside it."""
    trouble = []

    def opened(*machines, **prices):
        page = write_report(machines, prices, tmp_path_factory.mktemp("report"))
        alone = shutil.copy(page, tmp_path_factory.mktemp("alone"))
        tab = browser.new_page(offline=True)
        for event in ("pageerror", "dialog", "console", "requestfailed"):
            tab.on(event, lambda what: trouble.append(what))
        tab.goto(f"file://{alone}")
        return tab

    yield opened
    assert not trouble


@pytest.fixture(scope="module")
def tab(show):
    """Each case's rate tells which it is."""
    return show(
        result(
            case(around(904), data_wait_share=0.5),
            case(around(900), {"num_workers": 0}, data_wait_share=0.0),
            case(around(901), {"num_workers": 1}),
            case(around(912), {"num_workers": 12, "persistent_workers": True}),
            case(around(916), {"num_workers": 16}),
            case(around(10_000), {"amp": "bf16"}),
            case(around(500), {"args.rate": 0.001, "args.name": "a b"}),
            case("out_of_memory", {"batch_size": 640}),
            label=HOSTILE,
            machine=NO_GPU,
        )
    )


def rates(tab):
    return tab.locator("#cases tbody tr:visible td:nth-child(3)").all_inner_texts()


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("num_workers=0", "900"),
        ("num_workers=1", "901"),
        ("workers = 0", "900"),
        ("amp=off num_workers=4", "904 500 n/a"),
        ("batch_size=64 num_workers=4", "904 10,000 500"),
        ("oom", "n/a"),
        ("out of memory", "n/a"),
        ("status=out_of_memory", "n/a"),
        ("BF16 ok", "10,000"),
        ("16", "916"),
        ("persistent_workers", "912"),
        ("persistent_workers=true", "912"),
        ("persistent_workers=off num_workers=12", ""),
        ("limit=compute", "900"),
        ("input", "904"),
        ("args.rate=1e-3", "500"),
        ('name="a b"', "500"),
        ("net[batch_size=64,num_workers=1]", "901"),
        ("name=“a b”", "500"),
        ("baseline", "904 500"),
        ("baseline=off num_workers=4", "10,000 n/a"),
        ("fp32 num_workers=4", "904 500 n/a"),
        ("amp=fp32 num_workers=4", "904 500 n/a"),
        ("nonsense=1", ""),
        ("(*", ""),
    ],
)
def test_the_filter_means_what_it_says(tab, typed, found):
    tab.fill("#filter", typed)
    assert sorted(rates(tab)) == sorted(found.split())
    assert tab.inner_text("#count") == f"{len(found.split())} of 8 cases"


@pytest.mark.parametrize("away", ["#glossary", "about:blank"])
def test_after_back_the_filter_and_the_table_agree(tab, away):
    tab.fill("#filter", "bf16")
    tab.goto(tab.url.partition("#")[0] + away if away[0] == "#" else away)
    if away[0] == "#":
        tab.fill("#filter", "")
    tab.go_back()
    tab.wait_for_timeout(300)
    assert len(rates(tab)) == {"bf16": 1, "": 8}[tab.input_value("#filter")]


def test_numbers_sort_as_numbers_with_the_missing_last(tab):
    tab.fill("#filter", "num_workers=4")
    tab.click("#cases button:text('Samples/s')")
    assert rates(tab) == ["10,000", "904", "500", "n/a"]
    tab.click("#cases button:text('Samples/s')")
    assert rates(tab) == ["500", "904", "10,000", "n/a"]


def test_a_stranger_is_told_the_date_the_trials_each_column_and_each_setting(tab):
    assert HOSTILE in tab.inner_text("#answer")
    assert "measured on 2026-01-01" in tab.inner_text("#machines")
    assert "3 trials a case" in tab.inner_text("#section-1")
    explained = set(tab.locator("#glossary td:first-child").all_inner_texts())
    columns = set(tab.locator("section:not(#glossary) thead th").all_inner_texts())
    assert {"Trials", "Limit"} <= columns <= explained
    assert {"batch_size", "num_workers", "persistent_workers", "amp", "args.rate"} <= explained
    assert not {"GPU", "cuda_graph"} & explained


def test_no_link_needs_another_file(tab):
    links = tab.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    assert all(link.startswith("data:") or tab.locator(link).count() == 1 for link in links)
    with tab.expect_download() as download:
        tab.locator("figure a").first.click()
    assert download.value.suggested_filename == "01-ladder.svg"
    assert "From the baseline" in download.value.path().read_text()


def test_scaling_each_device_and_time_to_target_can_be_read_at_any_width(show):
    tab = show(scaling_run())
    sources = tab.evaluate("[...document.images].map(image => image.src)")
    svgs = [base64.b64decode(source.partition(",")[2]).decode() for source in sources]
    names = tab.evaluate("[...document.querySelectorAll('figure')].map(f => f.id.slice(3))")
    for name, texts in {
        "scaling": ["Efficiency (%)", "ddp, global batch 64", "Ideal"],
        "devices": ["A step alone (ms)", "GPU utilisation (%)"],
        "time-to-target": ["55 s (3 of 3 seeds)", "not reached (0 of 3 seeds)"],
    }.items():
        assert all(text in svgs[names.index(name)] for text in texts)
    for width in (1200, PHONE):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") == width
        drawn = tab.evaluate("[...document.images].map(i => i.naturalWidth && i.clientWidth)")
        for svg, pixels in zip(svgs, drawn, strict=True):
            points = float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
            smallest = min(map(float, re.findall(r"font[^;\"]*?([\d.]+)px", svg)))
            assert smallest * pixels / points >= 10
            assert pixels <= width
    assert tab.locator("#cases td.case").first.bounding_box()["width"] > PHONE / 3


def test_other_projects_files_get_their_ratios(show, tmp_path):
    old = save_foreign(tmp_path / "old.json", test_a=1.0, test_b=2.0, **{"test_c[n=1]": 3.0})
    new = save_foreign(tmp_path / "new.json", test_a=1.0, test_b=2.0, **{"test_c[n=1]": 30.0})
    tab = show(*read_results([old, new]))
    assert "test_c[n=1] at 0.10× the speed" in tab.inner_text("#answer")
    assert [row.split() for row in tab.locator("#section-1 tbody tr").all_inner_texts()] == [
        ["test_a", "1", "s", "1", "s", "1.00×?"],
        ["test_b", "2", "s", "2", "s", "1.00×?"],
        ["test_c[n=1]", "3", "s", "30", "s", "0.10×?"],
    ]
    tab.fill("#filter", "n=1 machine=new")
    assert tab.locator("#cases tbody tr:visible td:last-child").all_inner_texts() == ["0.10×?"]


@pytest.mark.parametrize("term", ["wrkers=1", "batch_size>64", "amp!=off"])
def test_a_term_that_is_not_understood_is_named(tab, term):
    tab.fill("#filter", f"ok {term}")
    assert tab.inner_text("#problem").startswith(f"Not understood: {term}. ")
    tab.fill("#filter", "num_workers=99")
    assert tab.inner_text("#problem").endswith("Its values here: 0, 1, 4, 12, 16.")


def test_a_phone_shows_the_key_columns_and_says_when_a_table_scrolls(show):
    runs = result(*gpu_run(), label="big box"), result(*gpu_run(0.5, 0.5), label="small")
    tab = show(*runs, small=1.0)
    tab.set_viewport_size({"width": 375, "height": 800})
    keys = tab.locator("thead th", has_text=re.compile("Against|Cost|Speed-up|Limit")).all()
    assert len(keys) == 11
    assert (
        max(box["x"] + box["width"] for key in keys if (box := key.bounding_box())) <= 375 - 12
    )  # the margin
    assert tab.locator("#cases .baseline").count() == 2
    tab.fill("#filter", "limit=input! machine=“big box” baseline")
    assert tab.locator("#cases tbody tr:visible").count() == 1
    assert not tab.is_visible("#all .sideways")
    tab.click("#all .more")
    assert tab.is_visible("#all .sideways")
    assert tab.is_visible("#cases button:text('Memory')")


def svg_of(tab, name):
    source = tab.get_attribute(f"figure[id$='{name}'] img", "src")
    return base64.b64decode(source.partition(",")[2]).decode()


def test_a_phone_breaks_no_number_and_has_the_baselines_limit_on_its_first_screen(show):
    tab = show(result(*gpu_run()), test=0.32)
    tab.set_viewport_size({"width": 390, "height": 664})
    broken = tab.evaluate(r"""() => {
        const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
        for (let node; (node = walker.nextNode()); )
            if (node.parentElement.closest("td:not(.case)"))
                for (const match of node.data.matchAll(/\d[\d.,]*\d/g)) {
                    const range = new Range();
                    range.setStart(node, match.index);
                    range.setEnd(node, match.index + match[0].length);
                    if (range.getClientRects().length > 1) found.push(match[0]);
                }
        return found;
    }""")
    assert (broken, tab.evaluate("document.documentElement.scrollWidth")) == ([], 390)
    reason = tab.locator("#answer p", has_text="The baseline waits for its data").bounding_box()
    assert reason["y"] + reason["height"] < 664


def test_the_filter_reads_what_people_type_on_a_large_grid(show):
    busy, idle = on_gpu(9e4, GRAPH, 100, 0, 1), on_gpu(3e4, TUNED, 40, 0, 1)
    tab = show(result(*large_grid(), busy, idle))

    def found(typed):
        tab.fill("#filter", typed)
        return tab.locator("#cases tbody tr:visible td.case span").all_inner_texts()

    assert found("bf16 4 workers") == found("workers 4 bf16") == found("amp=bf16 num_workers=4")
    assert len(found("bf16 4 workers batch 64")) == 4
    assert tab.inner_text("#reading") == "Read as: bf16 num_workers=4 batch_size=64"
    assert ["cuda_graph" in name for name in found("device")] == [True]
    assert len(found("out-of-memory")) == 20
    assert not found("quick")
    assert tab.inner_text("#problem").startswith("Not understood: quick.")
    assert found("batch=64 pin_memory=yes") == found("batch 64 pin_memory") != []
    assert not found("amp=fp8")
    assert re.match(r"No case has amp=fp8. Its values here: bf16, ", tab.inner_text("#problem"))
    assert not found("bf16 fp32")
    assert tab.inner_text("#problem") == "No case matches all of these terms."


def test_the_filter_knows_the_halves_of_a_suite(show):
    tab = show(parse_result(suite_run(), ""))
    for typed, is_tuned in (("tuned", True), ("as written", False)):
        tab.fill("#filter", typed)
        found = tab.locator("#cases tbody tr:visible td.case span").all_inner_texts()
        assert ["bf16" in name for name in found] == [is_tuned] * 2


def test_the_best_case_reaches_the_target_and_plots_keep_devices_apart(show):
    tab = show(scaling_run())
    assert re.search(r"best case is #\d \(parallel=ddp, devices=2\)", tab.inner_text("#answer"))
    assert all(f"parallel=ddp, devices={n}" in svg_of(tab, "effects") for n in (1, 2, 8))
    (curve,) = curves(rank(scaling_run())[0])
    assert [ratio.value for ratio in curve.points.values()] == pytest.approx([1, 2, 8])


@pytest.mark.parametrize("lacking", [0, 1, 2])
def test_three_machines_are_told_of_the_precision_that_is_fastest_and_cheapest(show, lacking):
    runs = [gpu_run(gpu=speed) for speed in (0.3, 0.6, 1)]
    for run in runs[:lacking]:
        run[:] = [own for own in run if own["cell"].get("amp") != "bf16"]
    tab = show(
        *(result(*run, label=name) for run, name in zip(runs, "abc", strict=True)), a=1, b=1, c=1
    )
    assert re.search(
        r"At bf16, batch 64, .*c (is the fastest|reaches).*175,000",
        text := tab.inner_text("#answer"),
    )
    assert "0.00159 on c" in text


def test_a_tie_in_cost_has_no_cheapest(show):
    runs = result(case(around(100, 0.05)), label="a"), result(case(around(202, 0.05)), label="b")
    text = show(*runs, a=1, b=2).inner_text("#answer")
    assert "is within the noise of that on a" in text
    assert "cheapest" not in text


def test_an_unsteady_run_gets_no_ring_and_a_missing_reading_no_panel(show):
    cases = case([50, 100, 200], cpu_cores=2), case([90, 150, 400], {"num_workers": 2}, cpu_cores=1)
    tab = show(result(*cases))
    assert not re.search("Best trade-off|memory|energy", svg_of(tab, "trade-offs"))
    assert "Not read: Peak GPU memory, GPU energy." in tab.inner_text("figure[id$='trade-offs']")
    assert not tab.locator("figure[id$='timeline']").count()
