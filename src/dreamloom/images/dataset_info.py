"""The metadata of an image data set: its image size, condition type, classes and example conditions."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dreamloom.config.schema import Config, leaves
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

    def check_conditions(self, part: MixPart) -> None:
        """Refuse a set that the generator cannot take: with no moves, unknown classes, or numbers in place of texts."""
        if self.condition == "nwm" and not isinstance(part.source, NavigationSource):
            raise UserError(
                "The condition 'nwm' is for the recipe 'navigation', or for RAEv2's navigation data with "
                f"{part.key}.target=nwm and {part.key}.condition_type=nwm."
            )
        if self.classes:
            part.source.keep_classes(self.classes)
        needs_names = self.condition == "text" and not part.source.has_text
        for label in part.source.labels:
            if self.condition == "label":
                self.class_number(label)
            elif needs_names and not self.caption(ImageSample(None, label, None)):
                raise UserError(
                    f"The condition is a text, and {part.config.data_dir} has only classes without names, such as "
                    f"{label}. Set conditioning.class_names to a file with one name a line, or conditioning.type=label."
                )


def find_dataset_info(config: Config, images: ImageSet, earlier_classes: Sequence[str] = ()) -> DatasetInfo:
    """Derive the metadata from the data set. `earlier_classes`, those of `stage_2.ckpt`, keep their rows."""
    height, width = _resolution(config) or images.median_size(config.training.image_size)
    sources = [part.source for part in images.parts]
    labels = list(dict.fromkeys(label for source in sources for label in source.labels))
    has_text = any(source.has_text for source in sources)
    kind = _stated_condition(config) or ("text" if has_text else "label" if len(labels) > 1 else "none")
    if kind in ("none", "nwm"):
        return DatasetInfo((height, width), kind)
    if not (labels or (has_text and kind == "text")):
        wanted = "one subfolder a class, a .cls or a label column" if kind == "label" else "a .txt or a text column"
        raise UserError(f"The condition is a {kind}, and the data set has none ({wanted}). Set conditioning.type=none.")
    if kind == "label":
        classes = _classes(config, labels, all(each.numbered for each in sources if each.labels), earlier_classes)
        return DatasetInfo((height, width), kind, classes, _evenly_spaced(sorted(labels, key=natural_order)))
    info = DatasetInfo((height, width), kind, **_prompts(config))
    samples = filter(None, (images.read(pick, None, False) for pick in images.subset(10 * EXAMPLES)))
    texts = dict.fromkeys(filter(None, map(info.caption, samples)))
    return dataclasses.replace(info, examples=_evenly_spaced(list(texts)))


def info_without_data(config: Config) -> DatasetInfo:
    """Derive the metadata from the config alone. Classes are then numbers."""
    height, width = _resolution(config) or (config.training.image_size,) * 2
    kind = _stated_condition(config)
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


def _resolution(config: Config) -> Sequence[int] | None:
    given = {"resolution": config.stage_1.params.get("resolution")}
    hints = {"resolution": Length | tuple[Length, Length] | None}
    return as_size(check_fields(hints, given, "stage_1.params")["resolution"])


def _stated_condition(config: Config) -> Literal["none", "label", "text", "nwm"] | None:
    if not config.stage_2.target:
        return "none"
    datasets = [config.dataset, *(leaf for leaf, *_ in leaves(config.dataset, "dataset"))]
    return config.conditioning.type or next((each.condition_type for each in datasets if each.condition_type), None)


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _classes(config: Config, labels: list[str], numbered: bool, earlier: Sequence[str]) -> list[str]:
    """Return the class of each row of the label table. New ones take free rows, then those of absent `earlier` ones."""
    limit = config.misc.num_classes
    if numbered:
        labels, highest = sorted(labels, key=int), (limit or MAX_CLASSES) - 1
        if label := next((label for label in (labels[0], labels[-1]) if not 0 <= int(label) <= highest), None):
            fix = "Correct the data, or set conditioning.type=none" if int(label) < 0 else "Raise misc.num_classes"
            raise UserError(f"The label {label} is out of range: it must be 0 to {highest}. {fix}.")
    elif limit and len(labels) > limit:
        raise UserError(f"The data set has {len(labels)} classes, and misc.num_classes is {limit}. Raise it.")
    in_range = all(label.isdecimal() and int(label) < min(limit or MAX_CLASSES, MAX_CLASSES) for label in labels)
    if in_range and config.stage_2.target == "ddt" and not earlier:  # In RAEv2's weights, a label's number is its row.
        return _numbers(limit if limit and config.stage_2.ckpt else max(map(int, labels)) + 1)
    rows, present, known = list(earlier), set(labels), set(earlier)
    absent = [row for row, name in enumerate(rows) if name not in present]
    for name in (name for name in labels if name not in known):
        if absent and len(rows) >= (limit or 0):
            rows[absent.pop(0)] = name
        else:
            rows.append(name)
    return rows


def _evenly_spaced(values: list[str]) -> list[str]:
    count = min(EXAMPLES, len(values))
    return [values[index * len(values) // count] for index in range(count)]
