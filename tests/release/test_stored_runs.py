"""After an upgrade, the site shows and serves what it did before."""

import re
import shlex

from tests.release.support import changes
from tests.release.visitor import Visitor


def test_old_passwords_work_and_roles_hold(ada, held):
    assert held["user"] in ada.get("/account").text
    with Visitor(ada.url) as viewer:
        viewer.sign_in("grace", held["password"])
        viewer.get(f"/runs/{held['runs']['dense']}")
        viewer.post(f"/runs/{held['runs']['dense']}/rebuild", status=403)


def test_every_page_opens(ada, held):
    statuses = {path: ada.http.get(path, follow_redirects=True) for path in held["pages"]}
    broken = [path for path, page in statuses.items() if page.status_code != 200 or page.url.path == "/sign-in"]
    assert broken == [], ada.logs()


def test_reports_schedules_and_reproducers_keep_every_value(answers, held):
    def unsigned(answer):
        """A schedules file names the version that serves it."""
        return {name: value for name, value in answer.items() if name != "tuneyard"}

    released = {path: unsigned(answer) for path, answer in held["answers"]["data"].items()}
    # Releases gave the build's checks and times for tasks that a pin or an exclusion had since given another schedule.
    corrected = rf"\./api/v1/runs/{held['runs']['network']}\.tasks(\[[01]\]\.(checks|profiled_ms)|\[\d\]\.share) "
    assert [line for line in changes(released, answers["data"]) if not re.match(corrected, line)] == []


def test_artifacts_uploads_and_trials_download_byte_for_byte(answers, held):
    assert answers["sha256"] == held["answers"]["sha256"]


def test_kernels_keep_their_text_and_other_code_is_marked(ada, answers, held, release):
    """The first release stored no code, so today's compiler generates it from the kernel and the schedule."""
    for path, text in held["answers"]["text"].items():
        if answers["text"][path] != text:
            page, _, view = path.rpartition("/")
            assert view == "source" or (view, release.name) == ("ir", "d2a7abc"), path
            assert "Another version of Tuneyard tuned" in ada.get(page).text


def test_comments_are_shown_where_they_were_made(ada, held):
    assert [page for page, text in held["comments"].items() if text not in ada.get(page).text] == []


def test_a_refused_model_still_offers_its_cut(ada, held):
    run = held["runs"]["refused"]
    hint = held["answers"]["data"][f"/api/v1/runs/{run}"]["findings"][0]["hint"]
    cut = shlex.split(re.search(r"--outputs (\S+)", hint)[1])[0].rstrip(".,")
    assert re.search(rf'outputs={cut}\b|name="outputs" value="{cut}"', ada.get(f"/runs/{run}").text)
