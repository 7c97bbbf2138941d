from django.db import models


class Product(models.Model):
    stock = models.PositiveIntegerField()
    photo = models.BinaryField(null=True)
    thumbnail = models.BinaryField(null=True)


class Order(models.Model):
    product = models.ForeignKey(Product, models.PROTECT)
    email = models.EmailField()
    status = models.TextField(default="placed")
