"""`tuneyard submit`: a run on a server, through its HTTP API. Needs neither Django nor a data folder."""

import argparse
import http.client
import json
import os
import shutil
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tqdm import tqdm

from compiler.findings import UsageError
from compiler.report import Report
from tuneyard import commands as cli
from tuneyard.terminal import print_report, printable

SUMMARY = "Tunes FILE on a server, signed in with $TUNEYARD_TOKEN."
POLL_SECONDS = 0.5
OUTAGE_SECONDS = 300  # The run outlives a restart of the server, so waiting for it should too.


class Unreachable(UsageError):
    """The server did not answer, which may pass."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The token goes only to the address that the user gave."""

    def redirect_request(self, *args: Any) -> None:
        return None


@dataclass(frozen=True)
class Server:
    url: str
    token: str

    @contextmanager
    def open(self, route: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Iterator[Any]:
        signed = {**(headers or {}), "Authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(f"{self.url}/api/v1/{route}", body, signed)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=300) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise (Unreachable if error.code in (502, 503, 504) else UsageError)(_refusal(error)) from None
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            raise Unreachable(f"cannot reach {self.url}: {getattr(error, 'reason', error)}") from None

    def call(self, route: str, body: Any = None, headers: Mapping[str, str] | None = None) -> dict[str, Any]:
        with self.open(route, body, headers) as response:
            try:
                return json.load(response)
            except ValueError:
                raise UsageError(f"{self.url} does not answer as a Tuneyard server does.") from None

    def post_form(self, route: str, fields: Mapping[str, str], files: Mapping[str, Path]) -> dict[str, Any]:
        """Files are streamed: a model can be larger than the memory of the machine that submits it."""
        boundary = uuid.uuid4().hex
        parts: list[bytes | Path] = []
        given: dict[str, str | Path] = {**fields, **files}
        for name, value in given.items():
            filename = f'; filename="{_quoted(value.name)}"' if isinstance(value, Path) else ""
            head = f'--{boundary}\r\nContent-Disposition: form-data; name="{_quoted(name)}"{filename}\r\n\r\n'
            parts += [head.encode(errors="replace"), value if isinstance(value, Path) else value.encode(), b"\r\n"]
        parts.append(f"--{boundary}--\r\n".encode())
        size = sum(part.stat().st_size if isinstance(part, Path) else len(part) for part in parts)
        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}", "Content-Length": str(size)}
        return self.call(route, _chunks(parts), headers)


def _quoted(name: str) -> str:
    return name.replace("\\", "\\\\").replace('"', '\\"').replace("\r", " ").replace("\n", " ")


def _chunks(parts: Sequence[bytes | Path]) -> Iterator[bytes]:
    for part in parts:
        if isinstance(part, bytes):
            yield part
        else:
            with part.open("rb") as source:
                yield from iter(lambda: source.read(2**20), b"")


def _refusal(error: urllib.error.HTTPError) -> str:
    if error.code == 401:
        return "the server does not accept $TUNEYARD_TOKEN. Make a new token on the site, or with `tuneyard token`."
    if location := error.headers.get("Location"):
        return f"the server redirects to {location}. Give --server the site's own address."
    try:
        return f"the server refused: {json.load(error)['error']}"
    except (ValueError, KeyError, TypeError):
        return f"the server answered {error.code} {error.reason}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a definition or a model")
    cli.add_options(parser)
    parser.add_argument("--server", required=True, metavar="URL", help="the site's address")
    parser.add_argument("--project", metavar="SLUG", help="the project to submit to (default: your own)")
    parser.add_argument("--wait", action="store_true", help="follow the run to its end")
    parser.add_argument("--out", type=Path, metavar="DIR", help="wait, and unpack the artifact here")


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="tuneyard submit", description=SUMMARY)
    add_arguments(parser)
    return run(parser.parse_args(words))


def run(args: argparse.Namespace) -> int:
    try:
        server = _server(args.server)
        created = _submit(server, args)
        if not (args.wait or args.out):
            print(json.dumps(created) if args.json else created["url"])
            return 0
        print(f"Run {created['id']} is at {created['url']}", file=sys.stderr)
        return _conclude(server, _follow(server, created["id"]), args)
    except (UsageError, OSError) as error:
        print(f"tuneyard: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped waiting. A run that was submitted goes on; cancel it on its page.", file=sys.stderr)
        return 130


def _server(url: str) -> Server:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("--server is an address such as http://127.0.0.1:8000.")
    token = os.environ.get("TUNEYARD_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError("set TUNEYARD_TOKEN to a token from the site, or from `tuneyard token USER`.")
    return Server(url.rstrip("/"), token)


def _submit(server: Server, args: argparse.Namespace) -> dict[str, Any]:
    options = cli.read_options(args)
    named = {"file": Path(args.file), "schedules": options.schedules, "samples": options.samples}
    files = {name: path for name, path in named.items() if path is not None}
    files |= {f"constant:{name}": path for name, path in options.constants.items()}
    for path in files.values():
        if not path.is_file():
            raise UsageError(f"{path} is not a file." + (" Put a folder in a zip." if path.is_dir() else ""))
    if args.out:
        from compiler.pipeline import check_destination

        check_destination(args.out, options)
    return server.post_form("runs", options.to_strings() | ({"project": args.project} if args.project else {}), files)


def _follow(server: Server, run_id: int) -> dict[str, Any]:
    answered, told = time.monotonic(), None
    with tqdm(unit="trial", disable=None, leave=False) as bar:
        while True:
            try:
                report, answered = server.call(f"runs/{run_id}"), time.monotonic()
            except Unreachable:
                if time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
            else:
                if report["state"] not in ("queued", "running"):
                    return report
                if report["waiting"] not in (None, told):
                    bar.write(told := report["waiting"], file=sys.stderr)
                bar.total, bar.n = report["trial_budget"], report["trials"]
                bar.set_description(report["phase"])
            time.sleep(POLL_SECONDS)


def _conclude(server: Server, report: dict[str, Any], args: argparse.Namespace) -> int:
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        print_report(Report.from_json(report), args.file)
    if any(finding["severity"] == "error" for finding in report["findings"]):
        return 1
    if report["state"] != "succeeded":
        raise UsageError(report["error"] or f"the run was {report['state']}.")
    if args.out:
        _download(server, report["id"], args.out)
        print(f"The artifact is in {args.out}", file=sys.stderr)
    return 0


def _download(server: Server, run_id: int, out: Path) -> None:
    """Nothing in `out` is touched until the whole artifact is unpacked beside it."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        packed, unpacked = Path(scratch, "artifact.zip"), Path(scratch, "artifact")
        with server.open(f"runs/{run_id}/artifact") as response, packed.open("wb") as copy:
            shutil.copyfileobj(response, copy, 2**20)
        try:
            with zipfile.ZipFile(packed) as archive:
                archive.extractall(unpacked)
        except zipfile.BadZipFile:
            raise UsageError(f"the download of run {run_id}'s artifact was cut short. Get it from its page.") from None
        for path in [path for path in unpacked.rglob("*") if path.is_file()]:
            placed = out / path.relative_to(unpacked)
            placed.parent.mkdir(parents=True, exist_ok=True)
            path.replace(placed)
