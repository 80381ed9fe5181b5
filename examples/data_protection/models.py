from django.conf import settings
from django.db import models


class Note(models.Model):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    text = models.TextField()


class Grant(models.Model):
    """Lets a user call the tools that match a glob, such as `notes.*`."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    tools = models.CharField(max_length=200)
