from django.contrib import admin
from django.urls import path

from bikesched.contrib.django import admin_urls
from shop import views

urlpatterns = [
    path("products/<int:product_id>/orders", views.place_order),
    path("products/<int:product_id>/photo", views.upload_photo),
    path("admin/jobs/", admin_urls()),
    path("admin/", admin.site.urls),
]
