"""The API, put together: its routes, and their OpenAPI description."""

from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, JsonResponse
from django.urls import URLPattern, path
from django.views.decorators.csrf import csrf_exempt
from ninja import NinjaAPI

from compiler import __version__
from webapp.api import failures, gate, nodes, refusals, runs, submission, workloads

PREFIX = "api/v1/"
ROUTERS = (runs.router, workloads.router, nodes.router, failures.router)

api = NinjaAPI(title="Tuneyard", version=__version__, auth=gate.Token(), openapi_url=None, docs_url=None)
refusals.install(api)
for router in ROUTERS:
    api.add_router("", router)


@csrf_exempt
@login_not_required
def description(request: HttpRequest) -> JsonResponse:
    document = api.get_openapi_schema(path_prefix=PREFIX)
    schemas = document["components"]["schemas"]
    schemas["Submission"] = submission.Submission.model_json_schema()
    _describe_hosts(schemas)
    return JsonResponse(document)


def _describe_hosts(schemas: dict[str, Any]) -> None:
    """A GPU's host is a CPU, which has no host. The type cannot say so, and would make the description endless."""
    target = schemas["Target"]
    schemas["Host"] = target | {"title": "Host", "properties": target["properties"] | {"host": {"type": "null"}}}
    target["properties"]["host"] = {"anyOf": [{"$ref": "#/components/schemas/Host"}, {"type": "null"}]}


def _routes() -> list[URLPattern]:
    """Each address once, and outside ninja's namespace, so that pages name them like any other."""
    methods = {
        view.url_name: sorted(method for operation in view.operations for method in operation.methods)
        for router in ROUTERS
        for view in router.path_operations.values()
    }
    routes = {route.name: route for route in api.urls[0] if isinstance(route, URLPattern)}
    return [
        path(f"{PREFIX}{routes[name].pattern}", gate.gated(routes[name].callback, allowed), name=name)
        for name, allowed in methods.items()
    ]


urlpatterns = [path(f"{PREFIX}openapi.json", description, name="openapi"), *_routes()]
