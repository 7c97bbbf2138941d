from django.contrib.admin.views.decorators import staff_member_required
from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

from bikesched.contrib.django import bikesched
from shop.jobs import fulfil
from shop.models import Order, Product
from shop.tasks import make_thumbnail


@require_POST
def place_order(request, product_id):
    product = get_object_or_404(Product, id=product_id)
    with transaction.atomic():
        order = Order.objects.create(product=product, email=request.POST["email"])
        bikesched.sync.schedule(fulfil, order.id, reference=order.id)
    return JsonResponse({"order": order.id}, status=202)


@require_POST
@staff_member_required
def upload_photo(request, product_id):
    with transaction.atomic():
        Product.objects.filter(id=product_id).update(photo=request.FILES["photo"].read())
        result = make_thumbnail.enqueue(product_id)
    return JsonResponse({"task": result.id}, status=202)
