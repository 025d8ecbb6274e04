"""Who gets in, and with which method. Tokens are the only way, so the API needs no CSRF check."""

from collections.abc import Callable, Collection
from copy import copy
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponseBase
from django.views.decorators.csrf import csrf_exempt
from ninja.security import HttpBearer

from webapp import accounts
from webapp.api import refusals

View = Callable[..., HttpResponseBase]


class Token(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        if user := accounts.token_user(token.strip()):
            request.user = user
        return user


def gated(view: View, methods: Collection[str]) -> View:
    """By itself, ninja refuses HEAD, and answers a wrong method in plain text before it looks at the token."""

    @csrf_exempt
    @login_not_required
    def admit(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
        if request.method == "HEAD":
            request = copy(request)
            request.method = "GET"
        if request.method in methods:
            return view(request, **arguments)
        if not Token()(request):
            return refusals.unauthorized()
        return refusals.refusal(405, f"This route takes {' or '.join(methods)}.", {"Allow": ", ".join(methods)})

    return admit
