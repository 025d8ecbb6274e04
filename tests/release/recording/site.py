"""A team's use of a released site: what it leaves in the database and the file store, and what the site answers."""

import json
import re
import shutil
from contextlib import contextmanager

from tests.release.deployments import POOL, deployment, move_to_pool
from tests.release.visitor import Visitor

PASSWORD = "only-for-the-tests"
PROJECT = "vision"
CPU = {"target": "avx2", "threads": "2", "project": PROJECT}
T4 = {"target": "t4", "project": PROJECT}
UP = ("up", "--no-example", "--target", "cpu")
RUN_TABS = ("", "/source", "/failures", "/build", "/activity")


def record(checkout, database, uploads, folder, scratch, private):
    """`private` maps this machine's paths to what takes their place in stored tracebacks."""
    with deployment(database, folder, scratch) as store:
        variables = {**store.variables, "TUNEYARD_DATA": str(folder / "data"), "TUNEYARD_LOCKS": str(scratch)}

        @contextmanager
        def visit(words, token=None, **more):
            with (
                checkout.serving(words, scratch / "site.log", **variables, **more) as (process, url),
                Visitor(url, token, process.output) as ada,
            ):
                if token:
                    ada.sign_in("ada", PASSWORD)
                else:
                    _found_team(ada, process.expect(r"administrator at \S+(/setup/\S+)")[1])
                    ada.token = checkout.run("token", "ada", **variables).strip()
                yield ada

        with visit(UP) as ada:
            runs = _submit(ada, uploads)
        with visit(UP, ada.token, TUNEYARD_FAULTS="1:segfault,2:wrong") as ada:
            runs["faulty"] = ada.submit(uploads / "faulty.py", target="cpu", trials="5", project=PROJECT)
            assert ada.succeeds(runs["faulty"])["tasks"][0]["failed"] == 2
        _replace_text(store, private)
        move_to_pool(store, POOL)
        with visit(("serve",), ada.token) as ada:
            held = {"user": "ada", "password": PASSWORD, "token": ada.token, "options": CPU, "runs": runs}
            held |= _review(ada, store, runs)
            _leave_queued(ada, store, runs, uploads)
            held["pages"] = _pages(store)
            for path in held["pages"]:
                ada.get(path)
            held["answers"] = ada.answers(_addresses(ada, store, runs, held["promoted"]))
            held["reproducer"] = f"/tasks/{_tasks(store, runs['dense'])[0]}/trials/2/reproducer"
            held["openapi"] = ada.get("/api/v1/openapi.json").json()
        store.save()
    for path in (folder / "data").iterdir():
        if path.name not in ("files", "secret-key", "started", "tuneyard.sqlite3"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    (folder / "held.json").write_text(json.dumps(held, indent=1))


def _join(visitor, link, name):
    visitor.post(link, {"username": name, "password1": PASSWORD, "password2": PASSWORD}, form_at=link)


def _found_team(ada, setup_link):
    _join(ada, setup_link, "ada")
    ada.post("/projects", {"name": PROJECT.title()})
    invitation = ada.get(ada.post(f"/projects/{PROJECT}/invitations", {"role": "viewer"}).headers["Location"])
    with Visitor(ada.url) as grace:
        _join(grace, re.search(r"/join/[\w-]+", invitation.text)[0], "grace")


def _submit(ada, uploads):
    attached = {"constant:w": uploads / "w.npy", "samples": uploads / "samples.npz"}
    runs = {
        "dense": ada.submit(uploads / "dense.py", trials="8", **CPU),
        "network": ada.submit(uploads / "network.onnx", trials="12", dim="batch=1,2", **CPU),
        "constant": ada.submit(uploads / "constant.py", attached, trials="2", **CPU),
        "own": ada.submit(uploads / "own.py", schedule="own", trials="2", **CPU),
        "continued": ada.submit(uploads / "continued.py", trials="2", **CPU),
        "untuned": ada.submit(uploads / "half.py", trials="0", **T4),
    }
    for run in runs.values():
        ada.succeeds(run)
    runs["recalled"] = ada.submit(uploads / "dense.py", trials="1", **CPU)
    assert ada.succeeds(runs["recalled"])["tasks"][0]["origin"] == "remembered"

    runs["tall_grid"] = ada.submit(uploads / "tall_grid.py", schedule="own", trials="0", **T4)
    runs["refused"] = ada.submit(uploads / "detector.onnx", trials="0", **CPU)
    assert ada.wait(runs["tall_grid"])["state"] == "failed"
    assert "--outputs" in ada.wait(runs["refused"])["findings"][0]["hint"]

    runs["asking"] = ada.start_at("/runs/new", {"trials": "0", **CPU}, {"file": uploads / "open.py"})
    runs["no_device"] = ada.submit(uploads / "dense.py", trials="4", **T4)
    ada.wait(runs["asking"], lambda report: report["phase"] == "asking")
    ada.wait(runs["no_device"], lambda report: report["phase"] == "tuning")

    runs["cancelled"] = ada.submit(uploads / "cancelled.py", trials="5000", **CPU)
    ada.wait(runs["cancelled"], lambda report: report["trials"] >= 2)
    ada.call(f"runs/{runs['cancelled']}/cancel")
    return runs


def _replace_text(store, replacements):
    for table, column, kind in store.text_columns():
        for old, new in replacements.items():
            changed = f'replace(CAST("{column}" AS text), %s, %s)'
            where = f'{changed} <> CAST("{column}" AS text)'
            store.sql(f'UPDATE {table} SET "{column}" = CAST({changed} AS {kind}) WHERE {where}', old, new, old, new)


def _tasks(store, run):
    return [task for (task,) in store.sql("SELECT id FROM tasks_task WHERE run_id = %s ORDER BY id", run)]


def _review(ada, store, runs):
    """Pins, excludes, promotes and comments."""
    first, second, *_ = _tasks(store, runs["network"])
    ada.post(f"/tasks/{first}/trials/1/pin")
    ada.post(f"/tasks/{second}/exclude", {"family": "map"})
    steered = ada.get(f"/api/v1/runs/{runs['network']}/schedules").json()["tasks"]
    assert steered[0]["pinned"] and steered[1]["excluded"] == ["map"]

    for name in ("dense", "recalled"):
        ada.post(f"/runs/{runs[name]}/promote")
    [(workload, target)] = store.sql("SELECT DISTINCT workload_id, target FROM tasks_promotion")

    [task], tall = _tasks(store, runs["dense"]), runs["tall_grid"]
    [(failure,)] = store.sql("SELECT min(id) FROM tasks_failure WHERE kind = 'trial'")
    [(user,)] = store.sql("SELECT id FROM auth_user WHERE username = 'ada'")
    ada.post(f"/failures/{failure}/assign", {"assignee": str(user)})
    finding = re.search(r"finding(?::|%3A)([0-9a-f]+)", ada.get(f"/runs/{tall}").text)[1]
    remarks = [
        (f"/tasks/{task}", {"trial": "2", "line": "3"}, f"/tasks/{task}/code?trial=2", "This loop could be unrolled"),
        (f"/runs/{tall}", {"finding": f"finding:{finding}"}, f"/runs/{tall}", "Swap the two block indices"),
        (f"/runs/{runs['own']}", {}, f"/runs/{runs['own']}/activity", "Ported from the old script"),
        (f"/workloads/{workload}", {}, f"/workloads/{workload}", "This one is in production"),
        (f"/failures/{failure}", {}, f"/failures/{failure}", "Seen once so far"),
    ]
    for subject, place, page, text in remarks:
        ada.post(f"{subject}/comments", {"text": text, **place})
        assert text in ada.get(page).text
    return {"promoted": f"/workloads/{workload}/promoted/{target}", "comments": {p: t for *_, p, t in remarks}}


def _leave_queued(ada, store, runs, uploads):
    """With no worker attached, these leave a job that reads, one that tunes and one that measures."""
    runs["queued"] = ada.submit(uploads / "open.py", trials="2", dim="n=6", **CPU)
    ada.post(f"/runs/{runs['continued']}/trials", {"trials": "2"})
    ada.post(f"/tasks/{_tasks(store, runs['continued'])[0]}/trials/1/rerun")
    steps = {step for (step,) in store.sql("SELECT step FROM tasks_job")}
    assert steps - {"keep"} == {"read", "tune", "measure"}, steps


def _pages(store):
    pages = ["/", "/workloads", "/inbox", "/nodes", "/projects", "/account", "/runs/compare?run=1&run=2"]
    pages += [f"/projects/{slug}" for (slug,) in store.sql("SELECT slug FROM tasks_project")]
    pages += [f"/workloads/{pk}" for (pk,) in store.sql("SELECT id FROM tasks_workload")]
    pages += [f"/failures/{pk}" for (pk,) in store.sql("SELECT id FROM tasks_failure")]
    for (run,) in store.sql("SELECT id FROM tasks_run"):
        pages += [f"/runs/new?from={run}", *(f"/runs/{run}{tab}" for tab in RUN_TABS)]
    for task, last in store.sql("SELECT id, last_number FROM tasks_task"):
        pages += [f"/tasks/{task}{tab}" for tab in ("", "/failures", "/code")]
        pages += [f"/tasks/{task}/trials/{number}" for number in range(1, last + 1)]
        pages += [f"/tasks/{task}/diff?trial=1&trial=2"] * (last > 1)
    return pages


def _addresses(ada, store, runs, promoted):
    """Of everything that stays as it is when a worker joins."""
    data, text, files = [], [], [f"/api/v1{promoted}", promoted]
    for run in (run for name, run in runs.items() if name not in ("queued", "continued")):
        route, tasks = f"/api/v1/runs/{run}", _tasks(store, run)
        data += [route, *[f"{route}/schedules"] * bool(tasks)]
        files += [f"{route}/trials", f"/runs/{run}/download/upload"]
        files += [f"{route}/artifact"] * (ada.report(run)["state"] == "succeeded")
        text += [f"/tasks/{task}/code/{form}" for task in tasks for form in ("kernel", "ir", "source")]
    for name in ("dense", "faulty"):
        [task] = _tasks(store, runs[name])
        data.append(f"/tasks/{task}/trials/2/reproducer")
        text.append(f"/tasks/{task}/code/ir?trial=2")
    return {"data": data, "text": text, "sha256": files}
