import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("tasks", "0001_initial"),
    ]

    operations = [
        migrations.RenameField(model_name="run", old_name="description", new_name="reading"),
        migrations.AddField(
            model_name="remembered",
            name="compiler",
            field=models.CharField(default="", max_length=40),
        ),
        migrations.AddField(
            model_name="remembered",
            name="signature",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="run",
            name="automatic",
            field=models.JSONField(null=True),
        ),
        migrations.AlterField(
            model_name="run",
            name="reading",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="search_seconds",
            field=models.FloatField(null=True),
        ),
        migrations.AlterField(
            model_name="device",
            name="target",
            field=models.JSONField(),
        ),
        migrations.AlterField(
            model_name="job",
            name="payload",
            field=models.JSONField(),
        ),
        migrations.AlterField(
            model_name="job",
            name="step",
            field=models.CharField(
                choices=[
                    ("read", "Read"),
                    ("prepare", "Prepare"),
                    ("tune", "Tune"),
                    ("measure", "Measure"),
                    ("retime", "Retime"),
                    ("compare", "Compare"),
                    ("build", "Build"),
                    ("keep", "Keep"),
                ],
                max_length=10,
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="findings",
            field=models.JSONField(),
        ),
        migrations.AlterField(
            model_name="run",
            name="options",
            field=models.JSONField(),
        ),
        migrations.AlterField(
            model_name="run",
            name="start_findings",
            field=models.JSONField(),
        ),
        migrations.AlterField(
            model_name="task",
            name="report",
            field=models.JSONField(),
        ),
        migrations.AlterField(
            model_name="task",
            name="state",
            field=models.JSONField(),
        ),
        migrations.CreateModel(
            name="KeptCode",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("schedule_id", models.CharField(max_length=12)),
                ("text", models.BinaryField()),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "task",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="kept_code",
                        to="tasks.task",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("task", "schedule_id"), name="one_text_per_schedule")],
            },
        ),
    ]
