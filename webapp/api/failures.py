"""The inbox: failures across runs, one a cause."""

from functools import partial

from ninja import Query, Router

from compiler.report import Blame
from tasks.models import Failure, Occurrence
from tuneyard import schemas
from webapp import access
from webapp.access import Request
from webapp.api import replies
from webapp.api.inputs import Id, InProjects, optional
from webapp.api.refusals import or_refused

router = Router(tags=["failures"])


class FailureFilters(InProjects):
    workload: Id = optional("Only failures that occurred in a run of this workload")
    run: Id = optional("Only failures that occurred in this run")
    state: schemas.FailureState = optional("Only failures in this state")
    kind: schemas.FailureKind = optional("Only workloads that fail, or only failed measurements")
    blame: Blame = optional("Only those caused by the workload, by a node, or by a bug in Tuneyard")


def _row(request: Request, failure: Failure) -> schemas.FailureRow:
    return schemas.FailureRow(
        id=failure.pk,
        url=replies.address(request, "failure", failure.pk),
        project=failure.project.slug,
        kind=failure.kind,
        blame=failure.blame,
        code=failure.code,
        title=failure.title,
        state=failure.state,
        assignee=replies.username(failure.assignee),
        count=failure.count,
        workload=failure.workload_id,
        run=failure.run_id,
        first_seen=failure.first_seen,
        last_seen=failure.last_seen,
    )


@router.get(
    "failures",
    response=or_refused({200: schemas.Page[schemas.FailureRow]}),
    operation_id="listFailures",
    url_name="api-failures",
)
def list_failures(request: Request, filters: Query[FailureFilters]) -> schemas.Page[schemas.FailureRow]:
    """The failures of the user's projects."""
    columns = filters.model_dump(include={"state", "kind", "blame"}, exclude_unset=True)
    failures = Failure.objects.filter(project__in=filters.projects(request), **columns)
    if filters.workload:
        occurrences = Occurrence.objects.filter(run__workload=access.workload(request, filters.workload))
        failures = failures.filter(pk__in=occurrences.values("failure"))
    if filters.run:
        failures = failures.filter(pk__in=access.run(request, filters.run).occurrences.values("failure"))
    rows = failures.select_related("project", "assignee").defer("text", "finding")
    return replies.page(rows, filters, partial(_row, request))


@router.get(
    "failures/{int:id}", response=or_refused({200: schemas.Failure}), operation_id="getFailure", url_name="api-failure"
)
def get_failure(request: Request, id: Id) -> schemas.Failure:
    """A failure with its full text, its hint and its finding."""
    failure = access.failure(request, id)
    return schemas.Failure(
        **vars(_row(request, failure)),
        text=failure.text,
        hint=failure.hint,
        finding=failure.finding,
        nodes=tuple(failure.nodes),
        shared_knobs=failure.shared_knobs,
    )
