from django.urls import path

from .atomic import atomic_chat
from .views import chat

urlpatterns = [path("chat/", chat), path("atomic-chat/", atomic_chat)]
