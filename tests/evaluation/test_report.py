"""The report in a real browser."""

import shutil

import pytest

from rubric_rm.clients import Completion
from rubric_rm.evaluation import compare_many
from tests.evaluation.conftest import pairs
from tests.evaluation.test_benchmarks import four_way, reads_numbers
from tests.evaluation.test_findings import judge, lengths_vary
from tests.scripted_server import judgment, prefers_good

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- {{ 7 * 7 }} 😀 &amp;"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def report(browser, score, tmp_path):
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))

    def show(*arguments, **options):
        score(*arguments, out=tmp_path / "out", **options)
        page.goto((tmp_path / "out" / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert not problems


def test_filters_and_pages(report):
    def script(call):
        number = int(call.shown.split()[2])
        return "Hm." if number < 4 else judgment("A") if number < 10 else prefers_good(call)

    page = report([row | {"source": ("even", "odd")[n % 2]} for n, row in enumerate(pairs(120))], script)
    assert (page.inner_text("#score"), page.inner_text("#count")) == ("94.2", "1 to 50 of 120")
    page.click("#next")
    assert page.inner_text("#count") == "51 to 100 of 120" and "question 50" in page.inner_text("#transcript")
    for flag, count in (("wrong", 10), ("failure", 4), ("flip", 6)):
        page.check(f"#{flag}")
        assert page.locator("#list button").count() == count
        page.uncheck(f"#{flag}")
    page.check("#flip")
    page.select_option("#subset", label="odd")
    assert page.locator("#list button div:first-child").all_inner_texts() == [f"question {n}" for n in (5, 7, 9)]
    assert page.locator(".columns .text").all_inner_texts() == ["Is correct.", "bad answer", "good"]
    page.click(".tabs >> text=Original order")
    assert page.locator(".columns .text").all_inner_texts() == ["Is correct.", "good", "bad answer"]
    page.fill("#search", "nothing like it")
    assert page.inner_text("#count") == "No matches"


def test_text_stays_text(report):
    row = {"id": HOSTILE, "source": HOSTILE, "prompt": HOSTILE, "chosen": HOSTILE, "rejected": f"no {HOSTILE}"}
    page = report([row], lambda call: judgment("A", HOSTILE, f"😀 so {HOSTILE}"))
    page.click(".tabs >> text=Original order")
    texts = page.locator("#transcript .text").all_text_contents()
    assert texts[:5] == [HOSTILE, HOSTILE, HOSTILE, f"no {HOSTILE}", f"😀 so {HOSTILE}"]
    assert page.locator(".plot th").last.inner_text() == HOSTILE
    assert page.evaluate("window.ran") is None and page.locator("img").count() == 0


def test_four_responses_and_ratings(report):
    rows = [four_way("1", "9", "123"), four_way("ref:1", "3", "7", "Ties")]
    page = report(rows, reads_numbers, benchmark="rewardbench2")
    assert sorted(page.locator(".columns .text").all_inner_texts()) == ["1", "2", "3", "9", "Is correct."]
    page.check("#wrong")
    assert page.locator(".tabs button").all_inner_texts() == ["Response 1: rated 3", "Response 2: rated 7"]


def test_findings_come_first_and_probabilities_are_plotted(report):
    page = report(lengths_vary(60), judge(0.75, confidence=0.99, rubric=HOSTILE))
    stock, overconfident = page.locator("#findings li").all_inner_texts()
    assert HOSTILE[:40] in stock and "overconfident" in overconfident and page.evaluate("window.ran") is None
    assert page.locator("#findings").bounding_box()["y"] < page.locator(".overview").bounding_box()["y"]
    dot, line = (page.locator(f"#reliability {part}").bounding_box() for part in ("circle", ".ideal"))
    assert dot["x"] > line["x"] + 0.9 * line["width"] and dot["y"] > line["y"] + 0.2 * line["height"]
    assert page.locator("#coverage circle").count() == 1 and "% for A" in page.inner_text(".tabs")


def test_a_given_rubric_and_a_reference_are_shown(report):
    page = report([pairs(1)[0] | {"rubric": HOSTILE, "answer": "42"}], prefers_good, columns={"reference": "answer"})
    assert page.locator("#transcript .text").all_text_contents()[1:3] == [HOSTILE, "42"]
    assert not page.locator("#findings, .chart").count()


def test_the_comparison(browser, score, tmp_path):
    judges = {"sound": judge(1), "<img src=x>": judge(first=1), "alike": judge(1)}
    for name, script in judges.items():
        score(lengths_vary(20), script, out=tmp_path / name)
    compare_many([tmp_path / name for name in judges], tmp_path / "page.html")
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator("#runs tbody th").all_inner_texts() == list(judges) and not page.locator("img").count()
    assert page.locator("#runs tbody td:nth-child(3)").all_inner_texts() == ["100.00", "50.00", "100.00"]
    whole, half, _ = (bar.bounding_box()["width"] for bar in page.locator(".value").all())
    assert half == pytest.approx(whole / 2, abs=1)
    noise, collapse = page.locator("#findings li").all_inner_texts()
    assert "items: alike scores 100.0 and sound 100.0" in noise
    assert collapse.startswith("<img src=x>: The judge has collapsed")


def test_the_comparison_links_to_the_items_that_changed(browser, score, tmp_path):
    rows = [row | {"id": f"p #{n}&"} for n, row in enumerate(pairs(60))]
    score(rows, lambda call: judgment("A") if "question 57" in call.shown else prefers_good(call), out=tmp_path / "a b")
    score(rows, prefers_good, out=tmp_path / "c")
    compare_many([tmp_path / "a b", tmp_path / "c"], tmp_path / "tables")
    page = browser.new_page()
    page.goto((tmp_path / "tables/comparison.html").as_uri())
    page.click("text=c fixed 1")
    page.click("text=before: 0.50")
    page.wait_for_selector("#transcript .columns")
    assert page.inner_text("#count") == "1 to 1 of 1" and "question 57" in page.inner_text("#transcript")
    assert "wrong" in page.inner_text(".tabs")


def test_the_search_covers_responses_and_the_surest_mistakes_come_first(report):
    def script(call):
        chance = {"question 3": 0.4, "question 5": 0.01}.get(call.shown.split("\n")[1], 0.9)
        chance = chance if call.responses[0].startswith("good") else 1 - chance
        return Completion(text=judgment("AB"[chance < 0.5]), chance_of_a=chance)

    page = report(pairs(8), script)
    page.select_option("#order", index=1)
    assert page.locator("#list button div:first-child").all_inner_texts()[:2] == ["question 5", "question 3"]
    page.fill("#search", "good answer answer")
    assert page.inner_text("#count") == "1 to 2 of 2"
