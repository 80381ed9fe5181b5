"""Stands for the settings of the site that you already have."""

import os
import secrets

MODEL = os.environ.get("TOOL_AWARE_MODEL") or "local"
VAULT_MODEL = os.environ.get("VAULT_MODEL") or MODEL
# With no key of your own, tokens can be read only until the process ends.
PROTECTION_KEY = os.environ.get("TOOL_AWARE_SECRET_KEY") or secrets.token_urlsafe(32)

SECRET_KEY = secrets.token_urlsafe(32)
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "examples.data_protection.urls"
LOGIN_URL = "/demo-sign-in/ada/"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "examples.data_protection",
]
MIDDLEWARE = [
    "django.middleware.common.CommonMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["CHAT_DB"]}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
