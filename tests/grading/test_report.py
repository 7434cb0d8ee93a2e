"""The page in a real browser."""

import pytest

from rubric_rm.grading import grades
from tests.evaluation.test_report import HOSTILE, browser  # noqa: F401
from tests.grading.test_grade import row
from tests.test_grader import RUBRIC, has_the_word


@pytest.fixture
def report(browser, graded, tmp_path):  # noqa: F811
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))

    def show(*arguments):
        graded(*arguments)
        page.goto((tmp_path / "out/report.html").as_uri())
        return page

    yield show
    page.close()
    assert not problems


def test_responses_are_filtered_sorted_and_shown_with_their_criteria(report, server):
    server.script = lambda call: "Hm." if "stuck\n[Criterion]\nred" in call.shown else has_the_word(call)
    data = [row("red green", id=n) for n in range(60)]
    page = report([*data, row("rude red", id="low", human_labels=[0, 0, 1], tags=["odd"]), row("green stuck")])
    assert page.inner_text("#count") == "1 to 50 of 62" and page.inner_text("#score") == "98.8"
    page.click("#next")
    assert page.inner_text("#count") == "51 to 62 of 62"
    page.select_option("#order", index=1)
    assert page.locator("#criteria .tag").all_inner_texts() == ["met", "not met", "met"]
    assert page.locator("#criteria .wrong").count() == 2 and "Looked for rude." in page.inner_text("#criteria")
    page.check("#failed")
    assert page.locator("#criteria .tag").first.inner_text() == "unparsable"
    page.uncheck("#failed")
    for narrow in (
        lambda: page.check("#disputed"),
        lambda: page.select_option("#tag", "odd"),
        lambda: page.click("#missed button"),
    ):
        page.reload()
        narrow()
        assert page.inner_text("#count") == "1 to 1 of 1" and "low" in page.inner_text("#list")


def test_text_stays_text(report):
    rubric = [{"criterion": HOSTILE, "points": 1, "tags": [HOSTILE]}, *RUBRIC]
    page = report([{"id": HOSTILE, "prompt": HOSTILE, "response": "red " + HOSTILE[:30], "rubrics": rubric}])
    for place in ("#missed", "#tags", "#list", "#criteria", "#transcript .text"):
        assert HOSTILE in page.inner_text(place)
    assert page.evaluate("window.ran") is None and not page.locator("img").count()


def test_a_rating_is_shown_and_a_page_that_is_full_says_so(report, server, monkeypatch):
    monkeypatch.setattr(grades, "MOST_CHARACTERS", 10)
    server.script = lambda _: "Nearly. <answer>[[10]]</answer>"
    page = report([row("a"), row("b")], {"mode": "rating"})
    assert page.inner_text("#score") == "100.0" and "Rated 10 of 10\nNearly." in page.inner_text("#transcript")
    assert "holds 1 of the responses" in page.inner_text("body")
