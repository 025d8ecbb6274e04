"""The HTTP API. Tokens are the only way in, so it needs no CSRF check, and every error is JSON."""

import functools
from collections.abc import Callable
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import Http404, HttpRequest, HttpResponseBase, JsonResponse
from django.urls import reverse
from django.utils.cache import get_conditional_response
from django.views.decorators.csrf import csrf_exempt

from compiler import options
from tasks import queries, services
from tasks.files import CONSTANT
from tasks.models import Project, Role, Run
from tasks.services import Refused
from webapp import access, accounts, downloads
from webapp.access import Request
from webapp.api import openapi

View = Callable[..., HttpResponseBase]
TEXT_FIELDS = ("project", "name", *(spec.name for spec in options.SPECS))
FILE_FIELDS = ("file", "schedules", "samples")


def _error(status: int, message: str, headers: dict[str, str] | None = None, **more: Any) -> JsonResponse:
    return JsonResponse({"error": message, **more}, status=status, headers=headers)


def endpoint(method: str) -> Callable[[View], View]:
    def decorate(view: View) -> View:
        @functools.wraps(view)
        def guarded(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
            scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
            user = accounts.token_user(secret.strip()) if scheme.lower() == "bearer" else None
            if user is None:
                message = "Send a valid token as `Authorization: Bearer TOKEN`. Your account page makes one."
                return _error(401, message, {"WWW-Authenticate": "Bearer"})
            if request.method != method and (request.method, method) != ("HEAD", "GET"):
                return _error(405, f"This route takes {method}.", {"Allow": method})
            request.user = user
            try:
                return view(request, **arguments)
            except Refused as refusal:
                return _error(409, str(refusal))

        return csrf_exempt(login_not_required(guarded))

    return decorate


@csrf_exempt
@login_not_required
def description(request: HttpRequest) -> JsonResponse:
    return JsonResponse(openapi.document())


def _address(request: Request, run: Run) -> dict[str, Any]:
    return {"id": run.pk, "url": request.build_absolute_uri(reverse("run", args=[run.pk]))}


def _report(request: Request, run: Run) -> JsonResponse:
    state = {
        "state": run.state,
        "phase": run.phase,
        "target": run.target_text,
        "trials": run.trial_count,
        "trial_budget": run.trial_budget if run.seconds_budget is None else None,
        "waiting": queries.waiting_reason(run),
        "error": run.error or None,
    }
    return JsonResponse(queries.report(run).to_json() | state | _address(request, run))


def _project(request: Request, name: str) -> Project:
    """By its slug, name or id. With none given, the first that the user owns, or else is a member of."""
    if not name:
        for role in (Role.OWNER, Role.MEMBER):
            if found := access.projects(request, role).order_by("pk").first():
                return found
        raise PermissionDenied("You are not a member of any project. Create one on the site.")
    known = list(access.projects(request))
    for key in ("slug", "name", "pk"):
        if len(matches := [project for project in known if str(getattr(project, key)) == name]) == 1:
            return access.project(request, matches[0].slug, Role.MEMBER)
    raise Http404


def _text_fields(request: Request) -> dict[str, list[str]]:
    """A misspelt option would otherwise be dropped without a word, and the run would spend its budget without it."""
    fields = {name.replace("-", "_"): values for name, values in request.POST.lists()}
    for name in fields:
        if name in FILE_FIELDS or name.startswith(CONSTANT):
            raise BadRequest(f"Send {name[:80]} as a file, with a file name: curl -F {name[:80]}=@PATH.")
        if name not in TEXT_FIELDS:
            raise BadRequest(f"There is no field {name[:80]!r}. The text fields are {', '.join(TEXT_FIELDS)}.")
    for name in request.FILES:
        if name not in FILE_FIELDS and not name.startswith(CONSTANT):
            raise BadRequest(f"There is no file field {name[:80]!r}. Use {', '.join(FILE_FIELDS)} or {CONSTANT}NAME.")
    if "file" not in request.FILES:
        raise BadRequest("Send the workload as the field `file` of a multipart form.")
    return fields


@endpoint("POST")
def create_run(request: Request) -> JsonResponse:
    fields, files = _text_fields(request), {name: given[-1] for name, given in request.FILES.lists()}
    project = _project(request, request.POST.get("project", ""))
    constants = {name.removeprefix(CONSTANT): file for name, file in files.items() if name.startswith(CONSTANT)}
    try:
        each = [options.parse({**fields, "target": target}) for target in fields.get("target", [""])]
        runs = services.submit(
            project,
            request.user,
            files["file"],
            each[0],
            targets=[parsed.target for parsed in each],
            attachments=services.Attachments(files.get("schedules"), files.get("samples"), constants),
            name=request.POST.get("name", ""),
        )
    except options.OptionError as error:
        return _error(400, str(error), fields=error.problems)
    except Refused as refusal:
        return _error(400, str(refusal))
    started = [_address(request, run) | {"target": run.target_text} for run in runs]
    location = reverse("api-run", args=[runs[0].pk])
    return JsonResponse(started[0] | {"runs": started}, status=201, headers={"Location": location})


@endpoint("GET")
def run_report(request: Request, pk: int) -> JsonResponse:
    run = access.run(request, pk)
    return _report(request, run)


@endpoint("POST")
def cancel(request: Request, pk: int) -> JsonResponse:
    run = access.run(request, pk, Role.MEMBER)
    services.cancel(run, request.user)
    run.refresh_from_db()
    return _report(request, run)


@endpoint("GET")
def schedules(request: Request, pk: int) -> HttpResponseBase:
    return downloads.schedules(access.run(request, pk))


@endpoint("GET")
def artifact(request: Request, pk: int) -> HttpResponseBase:
    return downloads.latest_artifact(access.run(request, pk))


@endpoint("GET")
def trials(request: Request, pk: int) -> HttpResponseBase:
    return downloads.trials_csv(access.run(request, pk))


@endpoint("GET")
def promoted(request: Request, pk: int, target: str) -> HttpResponseBase:
    promotion = queries.current_promotion(access.workload(request, pk), target)
    if promotion is None:
        return _error(404, f"This workload has no promoted artifact for {target}.")
    unchanged = get_conditional_response(request, etag=f'"{promotion.artifact.sha256}"')
    return unchanged or downloads.artifact(promotion.artifact)
