"""Starting, listing, steering and downloading runs."""

from functools import partial
from typing import Annotated

from django.core.exceptions import BadRequest
from django.http import HttpResponse, HttpResponseBase
from django.urls import reverse
from ninja import Query, Router, Status
from pydantic import ConfigDict, Field

from compiler.options import MAX_MINUTES, MAX_TRIALS
from compiler.tune.schedules_file import SchedulesFile
from tasks import queries, services
from tasks.models import Role, Run
from tuneyard.schemas import Page, RunReport, RunRow, RunState, Started, StartedRun
from webapp import access, downloads
from webapp.access import Request
from webapp.api import replies, submission
from webapp.api.inputs import WHOLE, Id, InProjects, JsonBody, optional, refuse_other_parameters
from webapp.api.refusals import or_refused
from webapp.views.runs import for_table

router = Router(tags=["runs"])


class RunFilters(InProjects):
    workload: Id = optional("Only the runs of this workload")
    state: RunState = optional("Only runs in this state")


class Budget(JsonBody):
    """With both, the search ends at whichever is reached first."""

    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), WHOLE] = optional("More measurements")
    minutes: float = optional("More tuning time", gt=0, le=MAX_MINUTES)


def _row(request: Request, run: Run) -> RunRow:
    return RunRow(
        id=run.pk,
        url=replies.address(request, "run", run.pk),
        project=run.project.slug,
        workload=run.workload_id,
        workload_name=run.workload.name,
        workload_version=run.version.number,
        target=run.target_text,
        state=run.state,
        phase=run.phase,
        trials=run.trial_count,
        latency_ms=run.latency_ms,
        tasks_ms=run.best_ms,
        has_artifact=run.artifact_id is not None,
        created_by=replies.username(run.created_by),
        created=run.created,
        finished=run.finished,
    )


@router.get("runs", response=or_refused({200: Page[RunRow]}), operation_id="listRuns", url_name="api-runs")
def list_runs(request: Request, filters: Query[RunFilters]) -> Page[RunRow]:
    """The runs of the user's projects."""
    runs = Run.objects.filter(project__in=filters.projects(request))
    if filters.workload:
        runs = runs.filter(workload=access.workload(request, filters.workload))
    if filters.state:
        runs = runs.filter(state=filters.state)
    return replies.page(for_table(runs), filters, partial(_row, request))


@router.post(
    "runs",
    response=or_refused({201: Started}, 403, 413),
    operation_id="createRun",
    url_name="api-runs",
    openapi_extra={
        "requestBody": submission.REQUEST_BODY,
        "responses": {201: replies.header("Location", "The first run's address in the API")},
    },
)
def create_run(request: Request, response: HttpResponse) -> Status[Started]:
    """Start a run for each target. Options are text in the syntax of their flags; one that breaks it gets a 400."""
    runs = submission.start(request)
    started = tuple(StartedRun(run.pk, replies.address(request, "run", run.pk), run.target_text) for run in runs)
    response["Location"] = reverse("api-run", args=[runs[0].pk])
    return Status(201, Started(**vars(started[0]), runs=started))


@router.get("runs/{int:id}", response=or_refused({200: RunReport}), operation_id="getRun", url_name="api-run")
def get_run(request: Request, id: Id) -> RunReport:
    """A run's state, and its report so far."""
    run = access.run(request, id)
    return RunReport(
        **vars(queries.report(run)),
        state=run.state,
        phase=run.phase,
        target=run.target_text,
        trials=run.trial_count,
        trial_budget=run.trial_budget if run.seconds_budget is None else None,
        waiting=queries.waiting_reason(run),
        error=run.error or None,
        id=run.pk,
        url=replies.address(request, "run", run.pk),
        project=run.project.slug,
        workload=run.workload_id,
    )


@router.post(
    "runs/{int:id}/cancel", response=or_refused({200: RunReport}, 403), operation_id="cancelRun", url_name="api-cancel"
)
def cancel_run(request: Request, id: Id) -> RunReport:
    """Stop a run and keep what was measured."""
    services.cancel(access.run(request, id, Role.MEMBER), request.user)
    return get_run(request, id)


@router.post(
    "runs/{int:id}/trials",
    response=or_refused({200: RunReport}, 403, 409, 413),
    operation_id="addTrials",
    url_name="api-trials",
)
def add_trials(request: Request, id: Id, budget: Budget) -> RunReport:
    """Have an ended run search on, and build again."""
    refuse_other_parameters(request)
    if not budget.model_fields_set:
        raise BadRequest('Give trials or minutes, such as {"trials": 64}.')
    services.add_trials(access.run(request, id, Role.MEMBER), request.user, budget.trials, budget.minutes)
    return get_run(request, id)


@router.post(
    "runs/{int:id}/rebuild",
    response=or_refused({200: RunReport}, 403, 409),
    operation_id="rebuildRun",
    url_name="api-rebuild",
)
def rebuild_run(request: Request, id: Id) -> RunReport:
    """Have an ended run build again from its trials, pins and exclusions."""
    services.rebuild(access.run(request, id, Role.MEMBER), request.user)
    return get_run(request, id)


@router.get(
    "runs/{int:id}/schedules",
    response=or_refused({200: SchedulesFile}, 409),
    operation_id="getSchedules",
    url_name="api-schedules",
)
def get_schedules(request: Request, id: Id) -> HttpResponseBase:
    """The best schedules so far, as schedules.json."""
    return downloads.schedules(access.run(request, id))


@router.get(
    "runs/{int:id}/artifact",
    response=or_refused({200: None}, 409),
    operation_id="getArtifact",
    url_name="api-artifact",
    openapi_extra=replies.ARTIFACT,
)
def get_artifact(request: Request, id: Id) -> HttpResponseBase:
    """The folder of the run's latest artifact, zipped."""
    return downloads.latest_artifact(access.run(request, id))


@router.get(
    "runs/{int:id}/trials",
    response=or_refused({200: None}),
    operation_id="getTrials",
    url_name="api-trials",
    openapi_extra=replies.file("text/csv"),
)
def get_trials(request: Request, id: Id) -> HttpResponseBase:
    """Every trial, one a row."""
    return downloads.trials_csv(access.run(request, id))
