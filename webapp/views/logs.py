"""A TVM tuning log, summarised. It is read within the request and never stored."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from django.core.files.uploadedfile import TemporaryUploadedFile
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.http import urlencode
from django.utils.text import slugify

from compiler.findings import Rejected, UsageError
from compiler.frontend import tvm_log
from compiler.targets.profiles import target_kind
from tasks import queries
from tasks.storable import storable
from webapp.findings import Links
from webapp.forms.runs import LogForm
from webapp.views.common import render_unstored


def _new_run(workload: tvm_log.LoggedWorkload, offered: dict[str, str]) -> str | None:
    """The form for tuning it here: on an attached device of its kind, or else for the log's own target."""
    if workload.definition is None:
        return None
    fields = {"source": workload.definition, "filename": f"{slugify(workload.name)[:60]}-line{workload.line}.txt"}
    with suppress(UsageError):
        fields["target"] = offered.get(target_kind(workload.target), workload.target)
    return f"{reverse('new-run')}?{urlencode(storable(fields))}"


def read(request: HttpRequest) -> HttpResponse:
    form = LogForm(request.POST, request.FILES) if request.method == "POST" else LogForm()
    context: dict[str, Any] = {"form": form}
    if form.is_valid():
        file = form.cleaned_data["file"]
        try:
            on_disk = isinstance(file, TemporaryUploadedFile)
            log = tvm_log.read(Path(file.temporary_file_path()) if on_disk else file.read())
        except Rejected as rejected:
            context["findings"] = [(finding, Links()) for finding in rejected.findings]
        else:
            offered = {offer.kind: offer.value for offer in queries.offered_targets()}
            context |= {
                "name": file.name,
                "log": log,
                "rows": [(workload, _new_run(workload, offered)) for workload in log.workloads],
                "unscheduled": sum(workload.best_ms is None for workload in log.workloads),
                "meanings": {group.kind: group.meaning for workload in log.workloads for group in workload.failures},
            }
    return render_unstored(request, "logs.html", context)
