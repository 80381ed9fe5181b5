"""A STAND-IN for your site's own login: anyone can be any of these users, with no password."""

from django.contrib.auth import login
from django.contrib.auth.models import User
from django.http import Http404
from django.shortcuts import redirect

GRANTS = {
    "ada": ["data.redact", "data.classify", "data.protect", "notes.*"],
    "olga": ["data.*", "notes.*"],  # the privacy officer, who alone may unprotect
}


def sign_in(request, name):
    if name not in GRANTS:
        raise Http404
    user, _ = User.objects.get_or_create(username=name)
    for tools in GRANTS[name]:
        user.grant_set.get_or_create(tools=tools)
    login(request, user)
    return redirect("/")
