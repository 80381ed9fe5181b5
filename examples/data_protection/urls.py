from django.urls import path

from . import demo_sign_in, views

urlpatterns = [
    path("", views.page),
    path("chat/", views.chat),
    path("poll/<str:turn_id>/", views.poll),
    path("atomic-chat/", views.atomic_chat),
    path("demo-sign-in/<str:name>/", demo_sign_in.sign_in),
]
