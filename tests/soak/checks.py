"""What must hold however a deployment was disturbed."""

import re
from collections import Counter, defaultdict

import httpx

from tests.deployment.workloads import saved_trials


def health(deployment):
    response = httpx.get(f"{deployment.site.url}/healthz", trust_env=False, timeout=120)
    assert response.status_code == (200 if response.json()["ok"] else 503)
    return response.json()


def trials(deployment):
    with deployment.database.connect() as connection:
        return set(saved_trials(connection))


def assert_none_lost_or_doubled(deployment, seen, budget):
    """`seen` holds every trial that was ever found committed. Returns how many runs ended in each state."""
    saved = trials(deployment)
    assert seen <= saved, f"lost: {seen - saved}"
    numbers, paid = defaultdict(list), defaultdict(list)
    for _, task, number, purpose, schedule, *_ in sorted(saved):
        numbers[task].append(number)
        paid[task] += [schedule] * (purpose not in ("retime", "in-model"))
    spent = Counter()
    for task, run, count, last in deployment.query("SELECT id, run_id, trial_count, last_number FROM tasks_task"):
        assert numbers[task] == list(range(1, last + 1)), f"task {task} has the trials {numbers[task]}"
        assert len(paid[task]) == len(set(paid[task])) == count, f"task {task} counts {count} of {paid[task]}"
        spent[run] += count
    runs = deployment.query("SELECT id, state, trial_count, error FROM tasks_run")
    for run, state, count, error in runs:
        assert count == spent[run] <= budget, f"run {run} counts {count} trials, and its tasks {spent[run]}"
        if state == "succeeded":
            assert count == budget, f"run {run} had {count} trials"
        else:
            # Three faults can strike one job in a row, which ends its run by design.
            assert state == "failed" and "was tried 3 times" in error, f"run {run} {state}: {error}"
    blamed = deployment.query("SELECT title FROM tasks_failure WHERE blame <> 'node'")
    assert not blamed, f"faults of the nodes were blamed on the workload or the compiler: {blamed}"
    return Counter(state for _, state, *_ in runs)


def assert_files_are_in_the_store(deployment):
    rows = deployment.query("SELECT file_key FROM tasks_artifact UNION SELECT file_key FROM tasks_version")
    assert {f"files/{key}" for (key,) in rows} <= deployment.stored_keys()
    assert not list(deployment.folder.glob("*/files/projects"))


def assert_one_mail_for_each_run(deployment):
    """A worker that dies just after sending has the mail sent again, under the same identity."""
    subjects = {message["Message-ID"]: message["Subject"] for message in deployment.mail.messages}
    mailed = sorted(int(found[1]) for subject in subjects.values() if (found := re.search(r"Run (\d+)", subject)))
    assert mailed == [run for (run,) in deployment.query("SELECT id FROM tasks_run ORDER BY id")], subjects
