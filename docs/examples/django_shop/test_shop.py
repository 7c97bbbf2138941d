from datetime import timedelta
from io import BytesIO

import pytest
from PIL import Image
from shop.models import Order, Product
from shop.tasks import make_thumbnail

from bikesched.contrib.django import bikesched


@pytest.fixture
def harness(transactional_db, bikesched_sync_harness):
    return bikesched_sync_harness(bikesched)


def test_an_order_is_paid_and_gets_a_receipt(harness, client, mailoutbox):
    bell = Product.objects.create(stock=2)
    client.post(f"/products/{bell.id}/orders", {"email": "rider@example.com"})
    harness.settle()
    assert (Order.objects.get().status, Product.objects.get().stock) == ("paid", 1)
    assert [mail.to for mail in mailoutbox] == [["rider@example.com"]]


def test_a_declined_order_frees_its_stock_and_is_forgotten_overnight(harness, client, mailoutbox):
    bell = Product.objects.create(stock=2)
    client.post(f"/products/{bell.id}/orders", {"email": "broke@example.com"})
    harness.settle()
    assert (Order.objects.get().status, Product.objects.get().stock, mailoutbox) == ("declined", 2, [])
    harness.advance(timedelta(days=1))
    assert not Order.objects.exists()


def test_a_photo_gets_a_thumbnail(harness, admin_client):
    bell = Product.objects.create(stock=2)
    Image.new("RGB", (640, 320)).save(photo := BytesIO(), "PNG")
    photo.seek(0)
    task_id = admin_client.post(f"/products/{bell.id}/photo", {"photo": photo}).json()["task"]
    harness.settle()
    assert make_thumbnail.get_result(task_id).return_value == [64, 32]
    assert Image.open(BytesIO(Product.objects.get().thumbnail)).size == (64, 32)
