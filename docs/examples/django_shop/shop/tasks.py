from io import BytesIO

from django.core.mail import send_mail
from PIL import Image

from shop.models import Order, Product

try:
    from django.tasks import task
except ImportError:  # before Django 6
    from django_tasks import task


@task
def send_receipt(order_id, email):
    send_mail(f"Your order {order_id}", "Thank you.", "shop@example.com", [email])


@task(priority=-10)
def make_thumbnail(product_id):
    image = Image.open(BytesIO(Product.objects.get(id=product_id).photo))
    image.thumbnail((64, 64))
    image.save(thumbnail := BytesIO(), "PNG")
    Product.objects.filter(id=product_id).update(thumbnail=thumbnail.getvalue())
    return image.size


@task
def forget_declined_orders():
    Order.objects.filter(status="declined").delete()
