"""A person at the site, and their scripts at its API."""

import hashlib
import json
import re

import httpx

from tests.server import eventually

ADDRESS = "http://site"  # Stands for the site's own in answers, since its port changes.


class Visitor:
    def __init__(self, url, token=None, logs=lambda: ""):
        self.url, self.token, self.logs = url, token, logs
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=120, headers={"Connection": "close"})

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.http.close()

    def get(self, path):
        """A page or a route of the API, which must answer 200."""
        headers = {"Authorization": f"Bearer {self.token}"} if path.startswith("/api/") else {}
        response = self.http.get(path, headers=headers, follow_redirects=True)
        assert response.status_code == 200, f"{path}: {response.status_code}\n{response.text[:1000]}\n{self.logs()}"
        assert response.url.path == httpx.URL(path).path, f"{path} leads to {response.url}"
        return response

    def post(self, path, fields=(), files=None, form_at="/account", status=302):
        secret = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.get(form_at).text)[1]
        response = self.http.post(path, data={**dict(fields), "csrfmiddlewaretoken": secret}, files=_parts(files))
        assert response.status_code == status, f"{path}: {response.status_code}\n{response.text}\n{self.logs()}"
        return response

    def sign_in(self, user, password):
        self.post("/sign-in", {"username": user, "password": password}, form_at="/sign-in")

    def start_at(self, path, fields=(), files=None):
        """The run that a form starts."""
        return int(self.post(path, fields, files).headers["Location"].removeprefix("/runs/"))

    def call(self, route, fields=None, files=None):
        headers = {"Authorization": f"Bearer {self.token}"}
        response = self.http.post(f"/api/v1/{route}", data=fields, files=_parts(files), headers=headers)
        assert response.is_success, f"{route}: {response.status_code}\n{response.text}\n{self.logs()}"
        return response.json()

    def submit(self, path, attachments=(), **fields):
        return self.call("runs", fields, {"file": path, **dict(attachments)})["id"]

    def report(self, run):
        return self.get(f"/api/v1/runs/{run}").json()

    def wait(self, run, until=lambda report: False):
        """The run's report, once it has ended or `until` holds."""

        def reached():
            report = self.report(run)
            return report if report["state"] not in ("queued", "running") or until(report) else None

        return eventually(reached, 200, lambda: f"{self.report(run)}\n{self.logs()}")

    def succeeds(self, run):
        report = self.wait(run)
        assert report["state"] == "succeeded", f"{report['error']} {report['findings']}\n{self.logs()}"
        return report

    def answers(self, paths):
        """What the site answers at each address, by the way that it is compared: as data, text or bytes."""
        forms = {
            "data": lambda response: json.loads(response.text.replace(self.url, ADDRESS)),
            "text": lambda response: response.text,
            "sha256": lambda response: hashlib.sha256(response.content).hexdigest(),
        }
        return {kind: {path: form(self.get(path)) for path in paths[kind]} for kind, form in forms.items()}


def _parts(files):
    return files and {field: (path.name, path.read_bytes()) for field, path in files.items()}
