"""The types of what requests hold, but for a submission. A name that a route does not know is refused."""

from collections.abc import Collection
from typing import Annotated, Any

from django.core.exceptions import BadRequest
from django.http import Http404, HttpRequest
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from tasks.models import Project
from webapp import access
from webapp.access import Request

MAX_ID = 2**53 - 1  # the largest whole number that every JSON reader keeps exact

Id = Annotated[int, Field(ge=1, le=MAX_ID)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]
# JSON has one type of number, so 64.0 is as whole as 64.
WHOLE = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)


def optional(description: str, **limits: Any) -> Any:
    """A field that is None when it is left out. Its type has no None, since null is not a value to send."""
    return Field(default_factory=lambda: None, description=description, **limits)


def refuse_other_parameters(request: HttpRequest, known: Collection[str] = ()) -> None:
    """A misspelt filter would otherwise list everything, and a script would act on the wrong rows."""
    for name, values in request.GET.lists():
        if name not in known:
            hint = f"The parameters are {', '.join(known)}." if known else "This route takes its fields as JSON."
            raise BadRequest(f"There is no parameter {name[:80]!r}. {hint}")
        if len(values) > 1:
            raise BadRequest(f"Give {name} only once.")


class JsonBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Paging(BaseModel):
    limit: int = Field(50, ge=1, le=200, description="The most items on the page")
    before: Id = optional("Only items with a lower id: the `next` of the page before")

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, data: Any, info: ValidationInfo) -> Any:
        if info.context:
            refuse_other_parameters(info.context["request"], cls.model_fields)
        return data


class InProjects(Paging):
    project: Name = optional("Only this project, by its slug, name or id")

    def projects(self, request: Request) -> list[Project]:
        return [named_project(request, self.project)] if self.project else list(access.projects(request))


def named_project(request: Request, name: str) -> Project:
    """One of the user's, by its slug, name or id."""
    known = list(access.projects(request))
    for key in ("slug", "name", "pk"):
        if len(matches := [project for project in known if str(getattr(project, key)) == name]) == 1:
            return matches[0]
    raise Http404
