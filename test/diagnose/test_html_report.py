"""The HTML report, in headless Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest

from fxkiln._base.report import Dispatch, Report, Rewrite, SourceOp
from fxkiln._compiler.listings import Listing
from fxkiln._diagnose.report import page as report_page

MARKUP = "</script><!--<img src=x onerror=alert(1)><b>bold</b>{{script}}"
DUMP = f"""
class GraphModule(torch.nn.Module):
    def forward(self, x: "f32[64, 96]", w: "f32[96, 128]", v: "f32[128, 32]"):
        # File: model.py:12 in forward, code: {MARKUP}
        up = torch.ops.aten.mm.default(x, w)
        half = torch.ops.aten.mul.Tensor(up, 0.5)
        scaled = torch.ops.aten.mul.Tensor(up, 0.7)
        erf = torch.ops.aten.erf.default(scaled)
        gate = torch.ops.aten.add.Tensor(erf, 1)
        nearly_gelu = torch.ops.aten.mul.Tensor(half, gate)
        # File: model.py:13 in forward, code: return self.down(h).softmax(-1)
        down = torch.ops.aten.mm.default(nearly_gelu, v)
        top = torch.ops.aten.amax.default(down, [-1], True)
        shifted = torch.ops.aten.sub.Tensor(down, top)
        exp = torch.ops.aten.exp.default(shifted)
        total = torch.ops.aten.sum.dim_IntList(exp, [-1], True)
        probabilities = torch.ops.aten.div.Tensor(exp, total)
        return (probabilities,)
"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def open_report(browser, request):
    """Afterwards, asserts that the page logged nothing and asked for nothing but itself."""
    page = browser.new_page(viewport={"width": 1400, "height": 850}, offline=True)
    page.set_default_timeout(120_000)
    complaints, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: complaints.append(str(what)))
    page.on("request", lambda asked: requests.append(asked.url))

    def visit(path):
        page.goto(Path(path).resolve().as_uri())
        return page

    yield visit
    if folder := os.environ.get("FXKILN_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"))
    page.close()
    assert complaints == []
    assert [url.partition(":")[0] for url in requests] == ["file"]


def text_of(page, selector):
    return page.locator(selector).inner_text()


def test_search_select_and_follow_links(command, open_report):
    Path("graph.txt").write_text(DUMP)
    command("inspect graph.txt --html report.html")
    launches = command("inspect graph.txt --json").json["dispatches"]
    page = open_report("report.html")
    rows = page.locator("#kernels tbody tr")
    assert rows.count() == launches > 1
    assert page.locator("#roofline circle").count() == 2
    shares = [float(cell[:-1]) for cell in page.locator("#kernels td:nth-child(4)").all_inner_texts()]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(100, abs=2)

    page.fill("#search", "aten.amax")
    assert "probabilities" in rows.inner_text()
    page.locator("#search").blur()
    page.keyboard.press("/")
    page.keyboard.type("aten.erf")
    assert (rows.count(), text_of(page, "#matches")) == (1, f"1 of {launches} kernels")
    rows.click()
    page.wait_for_selector("#nodes")
    assert re.search(r"\d% of the FMA peak", text_of(page, "#detail"))
    assert MARKUP in text_of(page, "#nodes")

    page.locator("#nodes tr.chosen").get_by_text("graph.txt:8").click()
    assert "erf = torch.ops.aten.erf" in text_of(page, ".line.chosen")
    assert MARKUP in text_of(page, "#lines")
    page.locator(".line.chosen .owner a").click()
    page.locator("#nodes tr.chosen").get_by_text("IR").click()
    assert "torch.aten.erf %" in text_of(page, ".line.chosen")
    page.locator(".line.chosen .owner a").click()
    page.wait_for_url(re.compile("#source/0/8$"))
    page.go_back()
    page.go_back()
    page.get_by_text("its code").click()
    assert "func.func @matmul" in text_of(page, ".line.chosen")

    page.get_by_role("link", name="Fusions").click()
    assert re.search(
        r"declined\s+fuse-gelu\s+the constants are not GELU's\s+nearly_gelu", text_of(page, "#fusions")
    )
    assert re.search(r"fused\s+fuse-softmax\s.*probabilities\s+graph.txt:17", text_of(page, "#fusions"))
    assert re.search(r"fused\s+fuse-nodes\s+epilogue", text_of(page, "#fusions"))
    assert re.search(r"fuse-nodes\s+\d+ \w+.*; nests: \d", text_of(page, "#passes"))

    page.get_by_role("link", name="IR", exact=True).click()
    page.get_by_role("link", name="lower-to-loops").click()
    page.fill("#search", "with Contraction")
    page.locator(".line .owner a").first.click()
    assert "torch.ops.aten." in text_of(page, ".line.chosen")


def test_markup_in_any_name_shows_as_text(tmp_path, open_report):
    place = f"{MARKUP}:1"
    dispatch = Dispatch("main", MARKUP, MARKUP, (SourceOp(MARKUP, MARKUP, place),), 0, 64)
    report = Report(MARKUP, declined=[Rewrite(MARKUP, "main", MARKUP, place, MARKUP)], dispatches=[dispatch])
    listings = [Listing(MARKUP, MARKUP, {0: MARKUP})]
    contents = report_page.Contents(MARKUP, report, None, listings, None, {MARKUP: [MARKUP]}, [MARKUP])
    (tmp_path / "report.html").write_text(report_page.render(contents))
    page = open_report(tmp_path / "report.html")
    page.locator("#kernels tbody tr").click()
    assert text_of(page, "#nodes code b") == MARKUP
    for tab in ("Fusions", "IR", "Source", "Kernels"):
        page.locator("#tabs").get_by_text(tab).click()
        page.wait_for_selector(f"#tabs [aria-current]:text('{tab}')")
        assert MARKUP in text_of(page, "#view")
        assert page.locator("img, b:text-is('bold')").count() == 0


def test_a_module_and_another_target_are_reported_without_times(command, open_report):
    Path("graph.txt").write_text(DUMP)
    command("compile graph.txt -o m.vmfb")
    command("inspect m.vmfb --html module.html")
    assert "is not timed" in Path("module.html").read_text()
    command("inspect graph.txt --target cuda:sm_80 --html report.html")
    page = open_report("report.html")
    assert "only on the CPU" in text_of(page, "#notes")
    assert page.locator("#roofline").count() == 0
    assert "would destroy" in command("inspect graph.txt --html graph.txt", status=2).err


@pytest.mark.slow
def test_the_swin_dump_is_usable(command, open_report, shared):
    command(f"inspect {shared}/dumps/swin_aot.txt --html report.html")
    page = open_report("report.html")
    page.fill("#search", "aten.bmm")
    page.locator("#kernels tbody tr").last.click()
    page.get_by_text("its code").click()
    assert "func.func @" in text_of(page, ".line.chosen")
    assert page.locator(".line").count() < 300
