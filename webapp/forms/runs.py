"""Forms that start and steer runs. Options are checked by the compiler's own parser."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from django import forms
from django.core.files import File
from django.core.files.base import ContentFile
from django.db.models import QuerySet
from django.utils.html import format_html

from compiler import options
from compiler.findings import UsageError
from compiler.frontend.reading import Choice, Question, Reading
from compiler.options import Options
from compiler.targets.profiles import PROFILES, parse_target
from tasks import queries
from tasks.models import Project, Run

# Label, placeholder and help for each option, in the order of the form. Others fall back on the parser's words.
WORDING = {
    "target": ("Other target", "cuda -arch=sm_75", "Any TVM target string."),
    "trials": ("Trials", "Automatic", ""),
    "minutes": ("Minutes", "No limit", ""),
    "dim": ("Dimensions", "batch=1,8", "Sizes by name. A list builds every size."),
    "shape": ("Input shapes", "input=1x128", "One input a line."),
    "function": ("Function", "", "The workload to take from the file."),
    "args": ("Arguments", "32,8", "For that function."),
    "inputs": ("Cut: inputs", "", "Start a model at these tensors."),
    "outputs": ("Cut: outputs", "", "End a model at these tensors."),
    "schedule": ("Schedule", "", "For a script with a schedule or template."),
    "precision": ("Precision", "", "Sums stay in float32."),
    "keep_fp32": ("Keep in float32", "*/norm*", "Nodes or tensors, one pattern a line."),
    "exclude": ("Exclude families", "winograd", "Left out of the whole run."),
    "threads": ("CPU threads", "Every core", "As it will run when deployed."),
    "target_host": ("Host target", "llvm -mtriple=aarch64-linux-gnu", "The host side of a GPU target."),
    "prefix": ("C prefix", "model", "For the artifact's symbols."),
    "tolerance": ("Tolerance", "By type", "The largest relative error of the final check."),
}
CHOICES = {
    "schedule": [("", "Tuneyard's"), ("own", "Only the file's own")],
    "precision": [("", "As written"), ("fp32", "fp32"), ("tf32", "tf32"), ("fp16", "fp16")],
}
PROMINENT = ("target", "trials", "minutes")


class ManyFilesInput(forms.FileInput):
    allow_multiple_selected = True


class ManyFilesField(forms.FileField):
    def __init__(self, suffix: str, **options: Any) -> None:
        super().__init__(required=False, widget=ManyFilesInput({"accept": suffix}), **options)

    def clean(self, data: Any, initial: Any = None) -> Any:
        return [forms.FileField.clean(self, file) for file in data or ()]


class ConstantsField(ManyFilesField):
    """NumPy files, each named after the input that it makes constant."""

    def __init__(self) -> None:
        super().__init__(".npy", help_text="NAME.npy makes the input NAME a constant.")

    def clean(self, data: Any, initial: Any = None) -> dict[str, File]:
        return {PurePosixPath(file.name).stem: file for file in super().clean(data)}


def _option_field(spec: options.Spec) -> forms.Field:
    label, placeholder, help_text = WORDING.get(spec.name, (spec.name.capitalize(), spec.metavar, spec.help))
    attributes: dict[str, Any] = {"placeholder": placeholder, "spellcheck": "false", "autocomplete": "off"}
    widget: forms.Widget
    if spec.name in CHOICES:
        widget = forms.Select(choices=CHOICES[spec.name])
    elif spec.name in ("dim", "shape", "keep_fp32"):
        widget = forms.Textarea(attributes | {"rows": 1})
    else:
        widget = forms.TextInput(attributes)
    return forms.CharField(required=False, label=label, help_text=help_text, widget=widget)


def _target_choices() -> list[tuple[str, str]]:
    def label(name: str, note: str) -> str:
        return format_html('<span>{} <span class="muted">{}</span></span>', name, note)

    devices = [
        (offer.value, label(offer.name, offer.kind + (f" × {offer.devices}" if offer.devices > 1 else "")))
        for offer in queries.offered_targets()
    ]
    return devices + [(name, label(profile.name, name)) for name, profile in PROFILES.items()]


class NewRunForm(forms.Form):
    """`earlier` is a run to start from: its files stand in for any that are not given."""

    file = forms.FileField(
        required=False, help_text="A TVM script, an ONNX or TensorFlow model, or a zip with external weights."
    )
    source = forms.CharField(
        label="Or paste a script",
        required=False,
        strip=False,
        widget=forms.Textarea({"class": "editor", "spellcheck": "false", "wrap": "off", "autocapitalize": "off"}),
    )
    filename = forms.CharField(required=False, max_length=200, widget=forms.HiddenInput)
    name = forms.CharField(
        label="Workload name",
        required=False,
        max_length=200,
        help_text="The same name again makes a new version.",
        widget=forms.TextInput({"placeholder": "The file's name"}),
    )
    schedules = forms.FileField(required=False, help_text="A schedules.json to start from.")
    samples = ManyFilesField(
        ".npz", label="Sample inputs", help_text="Real inputs, to check the artifact and guide fp16."
    )
    constants = ConstantsField()
    keep = forms.BooleanField(required=False)

    def __init__(self, *data: Any, projects: QuerySet[Project], earlier: Run | None, **more: Any) -> None:
        super().__init__(*data, **more)
        self.earlier, self.options = earlier, Options()
        self.fields["project"] = forms.ModelChoiceField(projects, empty_label=None, to_field_name="slug")
        choices = _target_choices()
        self.fields["targets"] = forms.MultipleChoiceField(
            choices=choices,
            required=False,
            widget=forms.CheckboxSelectMultiple,
            error_messages={"invalid_choice": "The device %(value)s has gone offline. Choose again."},
        )
        self.fields |= {spec.name: _option_field(spec) for spec in options.SPECS}
        values = [value for value, _ in choices]
        wanted = self.initial.get("target") or next((value for value in values if value not in PROFILES), "cpu")
        self.initial.update({"targets": [wanted], "target": ""} if wanted in values else {"target": wanted})

    def devices(self) -> list[Any]:
        return [box for box in self["targets"] if box.data["value"] not in PROFILES]

    def profiles(self) -> list[Any]:
        return [box for box in self["targets"] if box.data["value"] in PROFILES]

    def profile_chosen(self) -> bool:
        return any(box.data["selected"] for box in self.profiles())

    def further(self) -> list[forms.BoundField]:
        names = dict.fromkeys([*WORDING, *(spec.name for spec in options.SPECS), "schedules", "samples", "constants"])
        return [self[name] for name in names if name not in PROMINENT]

    def further_in_use(self) -> bool:
        return any(field.errors or field.value() for field in self.further())

    def upload(self) -> File | None:
        """Browsers send an editor's lines with CRLF, which would make an unchanged script a new version."""
        data = self.cleaned_data
        if data.get("file") or not data.get("source", "").strip():
            return data.get("file")
        text = data["source"].replace("\r\n", "\n").encode()
        # Under one name, unrelated scripts would become versions of one workload.
        return ContentFile(text, data.get("filename") or f"pasted-{hashlib.sha256(text).hexdigest()[:6]}.py")

    def clean(self) -> dict[str, Any]:
        data = self.cleaned_data
        if self.upload() is None and self.earlier is None and "file" not in self.errors:
            self.add_error("file", "Choose a file, or paste a script.")
        data["all_targets"] = list(dict.fromkeys(filter(None, [*data.get("targets", []), data.get("target")])))
        if not data["all_targets"] and "targets" not in self.errors:
            self.add_error("targets", "Choose at least one target.")
        try:
            self.options = options.parse(data)
            if data.get("target"):
                parse_target(data["target"])
        except options.OptionError as error:
            for name, problem in error.problems.items():
                self.add_error(name, problem[:1].upper() + problem[1:] + ".")
        except UsageError as error:
            self.add_error("target", str(error))
        return data


def _question_field(question: Question, choices: Sequence[Choice]) -> forms.Field:
    name, detail = question.name, question.detail
    if question.option == "function":
        labels = [(c.name, (c.detail or c.name) + (f", line {c.line}" if c.line else "")) for c in choices]
        return forms.ChoiceField(label="Which workload?", choices=labels, widget=forms.RadioSelect)
    label, example = {
        "dim": (f"Size of {name}", "8, or 1,8 to build both"),
        "shape": (f"Shape of {name}", "1x3x224x224"),
        "args": (f"Arguments of {name}", "32,8"),
    }[question.option]
    widget = forms.TextInput({"placeholder": example, "autocomplete": "off"})
    return forms.CharField(label=label, help_text=detail, max_length=1000, widget=widget)


class AnswersForm(forms.Form):
    """The questions that reading a run's upload raised. Once valid, `options` are the run's with the answers."""

    def __init__(self, run: Run, data: Mapping[str, Any] | None = None) -> None:
        super().__init__(data)
        self.options, reading = run.options, run.reading or Reading("unknown")
        self.questions = {f"answer_{index}": asked for index, asked in enumerate(reading.questions)}
        for name, question in self.questions.items():
            self.fields[name] = _question_field(question, reading.choices)

    def clean(self) -> dict[str, Any]:
        for name, text in list(self.cleaned_data.items()):
            option, subject = self.questions[name].option, self.questions[name].name
            try:
                self.options = self._with(option, subject, text)
            except options.OptionError as error:
                self.add_error(name, error.problems[option])
        return self.cleaned_data

    def _with(self, option: str, subject: str, text: str) -> Options:
        if option in ("function", "args"):
            return replace(self.options, **{option: getattr(options.parse({option: text}), option)})
        # Parsed together with the earlier sizes, so that the limit on their combinations holds.
        sizes = ",".join(text.replace(",", " ").split())
        parsed = options.parse({option: [self.options.to_strings().get(option, ""), f"{subject}={sizes}"]})
        return (
            replace(self.options, dims=parsed.dims) if option == "dim" else replace(self.options, shapes=parsed.shapes)
        )


class MoreTrialsForm(forms.Form):
    trials = forms.IntegerField(min_value=1, max_value=options.MAX_TRIALS)


class WeightsForm(forms.Form):
    file = forms.FileField(required=False, label="Model", help_text="The same network, exported with other weights.")
    constants = ConstantsField()


class CommentForm(forms.Form):
    text = forms.CharField(label="Comment", max_length=10_000)
    quote = forms.CharField(required=False)


class LogForm(forms.Form):
    file = forms.FileField(label="Log file", help_text="An AutoTVM or Ansor tuning log. It is read once and not kept.")
