"""The metadata of an image data set: its image size, condition type, classes and example conditions."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dreamloom.config.mix import leaves
from dreamloom.config.schema import Config
from dreamloom.config.typed import Length, check_fields
from dreamloom.core.errors import UserError, suggest
from dreamloom.core.spec import Field, Spec
from dreamloom.datasets.files import read_text
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.images.navigation import NavigationSource
from dreamloom.datasets.images.sets import ImageSample, ImageSet, MixPart
from dreamloom.models.rae.autoencoder import as_size

CAMERA = "image"
EXAMPLES = 10
MAX_CLASSES = 100_000
CLASS_ID = re.compile(r"-?\d+|n\d{8}")  # a number, or a WordNet ID as in ImageNet's folders


@dataclass
class DatasetInfo:
    """Stored in checkpoints, so that a run can sample without its data set."""

    size: tuple[int, int]
    condition: Literal["none", "label", "text", "nwm"] = "none"
    classes: list[str] = dataclasses.field(default_factory=list)
    examples: list[str] = dataclasses.field(default_factory=list)  # the labels or texts of the sample grids
    text_width: int = 0
    prompt_template: str | None = None  # None in runs that take each label itself as the text
    class_names: dict[str, str] = dataclasses.field(default_factory=dict)  # by class number or WordNet ID

    def __post_init__(self) -> None:
        self.size = (self.size[0], self.size[1])
        self._numbers = {name: number for number, name in enumerate(self.classes)}

    @property
    def spec(self) -> Spec:
        return Spec({CAMERA: Field("image", (*self.size, 3))}, Field("vector", (0,)))

    def class_number(self, label: object) -> int:
        """Return the index of a class name, or else of a class number. If all names are numbers, only names match."""
        name = str(label)
        if name in self._numbers:
            return self._numbers[name]
        digits = {int(each): number for each, number in self._numbers.items() if each.isdecimal()}
        by_index = len(digits) < len(self.classes)
        if name.isdecimal() and (int(name) < len(self.classes) if by_index else int(name) in digits):
            return int(name) if by_index else digits[int(name)]
        shown = self.classes if len(self.classes) <= 12 else [*self.classes[:5], "…", self.classes[-1]]
        numbers = f", or 0 to {len(self.classes) - 1}" if by_index else ""
        advice = "" if name.isdecimal() else suggest(name, self.classes)
        raise UserError(f"The label {name} is out of range. The classes are {', '.join(shown)}{numbers}.{advice}")

    def caption(self, sample: ImageSample) -> str | None:
        """Return the sample's text, or else its class's name in the template. A class without a name gives None."""
        if sample.text or not sample.label or self.prompt_template is None:
            return sample.text or sample.label
        name = self.class_names.get(sample.label, sample.label)
        if self.prompt_template != "{class_name}":  # ImageNet lists synonyms, and a sentence takes the first.
            name = name.split(", ")[0]
        return None if CLASS_ID.fullmatch(name) else self.prompt_template.replace("{class_name}", name)

    def check_labels(self, part: MixPart) -> None:
        """Refuse a set whose labels the generator cannot take: unknown classes, or numbers in place of texts."""
        needs_names = self.condition == "text" and not part.source.has_text
        for label in part.source.labels:
            if self.condition == "label":
                self.class_number(label)
            elif needs_names and not self.caption(ImageSample(None, label, None)):
                raise UserError(
                    f"The condition is a text, and {part.config.data_dir} has only classes without names, such as "
                    f"{label}. Set conditioning.class_names to a file with one name a line, or conditioning.type=label."
                )


def find_dataset_info(
    config: Config, images: ImageSet, known: dict[str, Any] | None, earlier_classes: Sequence[str] = ()
) -> DatasetInfo:
    """Derive the metadata from the data set. A resumed run passes its checkpoint's as `known`, which is kept.

    `earlier_classes` are those of `stage_2.ckpt`, which keep their rows in the label table.
    """
    if known:
        return DatasetInfo(**known)
    height, width = _resolution(config) or images.median_size(config.training.image_size)
    if not config.stage_2.target:
        return DatasetInfo((height, width))
    sources = [part.source for part in images.parts]
    labels = list(dict.fromkeys(label for source in sources for label in source.labels))
    has_text = any(source.has_text for source in sources)
    kind = _stated_condition(config)
    if kind == "nwm":
        if not all(isinstance(source, NavigationSource) for source in sources):
            raise UserError(
                "The condition 'nwm' is for the recipe 'navigation', or for RAEv2's navigation data with "
                "dataset.target=nwm and dataset.condition_type=nwm."
            )
        return DatasetInfo((height, width), kind)
    kind = kind or ("text" if has_text else "label" if len(labels) > 1 else "none")
    if kind != "none" and not (labels or (has_text and kind == "text")):
        wanted = "one subfolder a class, a .cls or a label column" if kind == "label" else "a .txt or a text column"
        raise UserError(f"The condition is a {kind}, and the data set has none ({wanted}). Set conditioning.type=none.")
    if kind == "label":
        numbered, limit = all(source.numbered for source in sources if source.labels), config.misc.num_classes
        classes = _keep_rows(_classes(labels, numbered, limit), earlier_classes, limit)
        in_range = all(label.isdecimal() and int(label) < min(limit or MAX_CLASSES, MAX_CLASSES) for label in labels)
        if (
            in_range and config.stage_2.target == "ddt" and not earlier_classes
        ):  # In RAEv2's weights, a label's number is its row.
            classes = _numbers(limit if limit and config.stage_2.ckpt else max(map(int, labels)) + 1)
        return DatasetInfo((height, width), kind, classes, _evenly_spaced(sorted(labels, key=natural_order)))
    samples = (images.read(pick, None, False) for pick in images.subset(10 * EXAMPLES if kind == "text" else 0))
    info = DatasetInfo((height, width), kind, **_prompts(config))
    texts = filter(None, (info.caption(sample) for sample in samples if sample))
    return dataclasses.replace(info, examples=_evenly_spaced(list(dict.fromkeys(texts))))


def info_without_data(config: Config) -> DatasetInfo:
    """Derive the metadata from the config alone. Classes are then numbers."""
    height, width = _resolution(config) or (config.training.image_size,) * 2
    kind = "none" if not config.stage_2.target else _stated_condition(config)
    if kind is None or (kind == "label" and not config.misc.num_classes):
        raise UserError("Without training, a config must state conditioning.type, and for labels misc.num_classes.")
    classes = _numbers(min(config.misc.num_classes or 0, MAX_CLASSES)) if kind == "label" else []
    return DatasetInfo((height, width), kind, classes, _evenly_spaced(classes), **_prompts(config))


def _prompts(config: Config) -> dict[str, Any]:
    """Return the template and the class names: lines such as `tench` or `n01440764 tench`, or a Python list's items."""
    names, template = {}, config.conditioning.prompt_template or "{class_name}"
    if "{class_name}" not in template:
        raise UserError(f"conditioning.prompt_template must contain {{class_name}}, but is '{template}'.")
    if path := config.conditioning.class_names:
        text = read_text(Path(path).expanduser())
        lines = re.findall(r'^ +"(.*)",', text, re.MULTILINE) if path.endswith(".py") else text.split("\n")
        for number, line in enumerate(filter(None, map(str.strip, lines))):
            stated = re.fullmatch(r"(\d+|n\d{8})[\s,;:]+(.+)", line)
            if stated:
                names[stated[1]] = stated[2]
            if not (stated and stated[1].isdecimal()):
                names[str(number)] = stated[2] if stated else line
    return {"prompt_template": template, "class_names": names}


def _keep_rows(classes: list[str], earlier: Sequence[str], limit: int | None) -> list[str]:
    """Order the classes as `earlier` does. New ones take the free rows up to `limit`, then those of absent classes."""
    rows, present = list(earlier), set(classes)
    absent = [row for row, name in enumerate(rows) if name not in present]
    for name in sorted(present - set(earlier), key=classes.index) if earlier else classes:
        if absent and len(rows) >= (limit or 0):
            rows[absent.pop(0)] = name
        else:
            rows.append(name)
    return rows


def _resolution(config: Config) -> Sequence[int] | None:
    given = {"resolution": config.stage_1.params.get("resolution")}
    hints = {"resolution": Length | tuple[Length, Length] | None}
    return as_size(check_fields(hints, given, "stage_1.params")["resolution"])


def _stated_condition(config: Config) -> Literal["none", "label", "text", "nwm"] | None:
    datasets = [config.dataset, *(leaf for leaf, *_ in leaves(config.dataset, "dataset"))]
    return config.conditioning.type or next((each.condition_type for each in datasets if each.condition_type), None)


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _classes(labels: list[str], numbered: bool, limit: int | None) -> list[str]:
    if not numbered:
        if limit and len(labels) > limit:
            raise UserError(f"The data set has {len(labels)} classes, and misc.num_classes is {limit}. Raise it.")
        return labels
    low, high, limit = min(map(int, labels)), max(map(int, labels)), limit or MAX_CLASSES
    if low < 0 or high >= limit:
        fix = "Mend the data, or set conditioning.type=none" if low < 0 else "Raise misc.num_classes"
        raise UserError(f"The label {low if low < 0 else high} is out of range: it must be 0 to {limit - 1}. {fix}.")
    return sorted(labels, key=int)


def _evenly_spaced(values: list[str]) -> list[str]:
    count = min(EXAMPLES, len(values))
    return [values[index * len(values) // count] for index in range(count)]
