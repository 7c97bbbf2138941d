from django.db import migrations, models


def _id():
    return "id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Product",
            [
                _id(),
                ("stock", models.PositiveIntegerField()),
                ("photo", models.BinaryField(null=True)),
                ("thumbnail", models.BinaryField(null=True)),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                _id(),
                ("product", models.ForeignKey("shop.Product", models.PROTECT)),
                ("email", models.EmailField(max_length=254)),
                ("status", models.TextField(default="placed")),
            ],
        ),
    )
