from django.db import transaction
from django.db.models import F

from bikesched import Job, PermanentError, current_step
from bikesched.contrib.django import bikesched
from shop.models import Order, Product
from shop.tasks import send_receipt


def reserve(connection, order_id: int) -> int:
    Product.objects.filter(order=order_id).update(stock=F("stock") - 1)
    Order.objects.filter(id=order_id).update(status="reserved")
    return order_id


@transaction.atomic
def release(order_id: int) -> None:
    """A compensation may run more than once, so the status says whether it has."""
    if Order.objects.filter(id=order_id, status="reserved").update(status="declined"):
        Product.objects.filter(order=order_id).update(stock=F("stock") + 1)


def charge(order_id: int) -> str:
    """Stands for a payment provider, which would take the step's key as its idempotency key."""
    if Order.objects.get(id=order_id).email.startswith("broke@"):
        raise PermanentError("the card was declined")
    return current_step().key


def confirm(connection, order_id: int) -> None:
    Order.objects.filter(id=order_id).update(status="paid")
    send_receipt.enqueue(order_id, Order.objects.get(id=order_id).email)


@bikesched.handler("fulfil")
async def fulfil(job: Job[int]) -> None:
    await job.transaction("reserve", reserve, job.payload, using="default", compensate=release)
    await job.step("charge", charge, job.payload)
    await job.transaction("confirm", confirm, job.payload, using="default")
