import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("tasks", "0003_fill_new_columns"),
    ]

    operations = [
        migrations.CreateModel(
            name="Anatomy",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="tasks.run",
                    ),
                ),
                ("nodes", models.JSONField()),
                ("profile", models.JSONField()),
                ("tensors", models.JSONField()),
            ],
        ),
    ]
