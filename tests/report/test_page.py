import base64

import pytest
from playwright.sync_api import expect

from flowjax import write_report
from flowjax.report.results import Results
from tests.support.browser import CHROMIUM, chromium

MARKUP = '</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


def audited(score, /, answer="🙂 it is green", **fields):
    span = {"start": len(answer) - 5, "end": len(answer), "text": answer[-5:]}
    grid = {"blocks": 2, "tokens_per_column": 1, "starts": [0, span["start"]]}
    row = {"question": "why?", "answer": answer, "status": "ok", "score": score}
    row |= {"flagged": score > 0.5, "culprit": span | {"token": 1, "block": 1}, "flagged_spans": []}
    if score > 0.5:
        row["flagged_spans"] = [span | {"score": score}]
        row["event_scores"] = grid | {"values": base64.b64encode(b"\0\0\x10\xff").decode()}
    return row | fields


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or faults.append(request))

    def opened(rows=None, **options):
        if rows is not None:
            write_report(rows, tmp_path / "page.html", **options)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield opened
    page.close()
    assert not faults


def test_totals_order_highlights_and_filters(show):
    unscored = audited(0, status="too_long", score=None, flagged=None, status_detail="9 tokens")
    repair = {
        "original_answer": "it was red",
        "original_score": 0.95,
        "repair": {"action": "replaced"},
    }
    page = show(
        [
            audited(0.2, group="a", label=0),
            unscored,
            audited(0.9, group="b", label=1),
            audited(0.1, "it is amber", group="a", **repair),
            audited(0.4, group="a", label=1),
        ]
    )
    expect(page.locator(".score")).to_have_text(["0.90", "0.40", "0.20", "0.10", "–"])
    expect(page.locator("#rate")).to_have_text("25.0%")
    expect(page.locator("#not-scored")).to_contain_text("1 too long")
    expect(page.locator("#groups tr")).to_have_count(3)
    expect(page.locator("mark.culprit")).to_have_text("green")
    expect(page.locator(".before")).to_have_text("it was red")
    expect(page.locator("canvas")).to_be_visible()
    expect(page.locator("figcaption")).to_contain_text(["AUROC 1.000", "Reliability", "Culprits"])
    page.select_option("#show", "Missed")
    expect(page.locator(".score")).to_have_text(["0.40"])
    page.select_option("#show", "All answers")
    page.fill("#search", "AMBER")
    expect(page.locator(".score")).to_have_text(["0.10"])


def test_users_text_stays_text(show):
    rows = [audited(0.9, MARKUP, question=MARKUP, group=MARKUP, id=MARKUP), audited(0.1, group="b")]
    page = show(rows, title=MARKUP)
    for selector in (".answer", ".question", "#groups bdi"):
        expect(page.locator(selector).first).to_have_text(MARKUP)
    assert page.locator("img").count() == 0 and page.title().startswith(MARKUP)


def test_a_large_page_shows_a_screenful_at_a_time(show):
    page = show(audited(at / 5000, id=at) for at in range(5000))
    expect(page.locator("article")).to_have_count(50)
    expect(page.locator("article").first).to_contain_text("id 4999")
    page.click("#more")
    expect(page.locator("article")).to_have_count(100)


def test_a_notebook_shows_the_same_view(show, tmp_path):
    (tmp_path / "page.html").write_text(Results([audited(0.9, MARKUP)])._repr_html_(), "utf-8")
    expect(show().frame_locator("iframe").locator(".answer")).to_have_text(MARKUP)
