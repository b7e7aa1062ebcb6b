"""Translating RAEv2's `dataset` and `eval.datasets` sections, in place. Both functions return what is not honoured."""

from pathlib import Path
from typing import get_args, get_type_hints

from dreamloom.config.layers import Layer, section_of
from dreamloom.config.schema import DatasetParams, EvalDatasetConfig

METRICS = get_args(get_args(get_type_hints(EvalDatasetConfig)["metrics"])[0])


def translate_dataset(dataset: Layer, key: str) -> list[str]:
    """`target` names an RAEv2 reader. Except for `nwm`, the files show the format, and it only selects a subfolder."""
    target, params = dataset.pop("target", None) or key.partition("eval.datasets.")[2], section_of(dataset, "params")
    if "nwm" in (target, dataset.get("condition_type")):
        dataset |= {"target": "nwm", "condition_type": "nwm"}
        dataset |= {name: params.pop(name) for name in ("data_dir", "split") if name in params}
        if "metric_waypoint_spacing" in params:
            params["waypoint_spacing"] = params.pop("metric_waypoint_spacing")
    elif (
        target and isinstance(root := dataset.get("data_dir"), str) and (Path(root).expanduser() / str(target)).is_dir()
    ):
        dataset["data_dir"] = str(Path(root) / str(target))
    dataset.pop("name", None)
    if isinstance(dataset.get("split"), list):
        dataset["splits"] = dataset.pop("split")
    if "subset" in dataset:
        dataset["subsets"] = dataset.pop("subset")
    notes = []
    for section, prefix, schema in ((dataset, key, EvalDatasetConfig), (params, f"{key}.params", DatasetParams)):
        for name in [name for name in section if name not in get_type_hints(schema)]:
            notes.append(f"{prefix}.{name}: ignored")
            del section[name]
    mix = dataset.get("mix")
    for index, child in enumerate(mix if isinstance(mix, list) else ()):
        notes += translate_dataset(child, f"{key}.mix[{index}]") if isinstance(child, dict) else []
    return notes


def translate_eval_datasets(datasets: Layer, generates: bool) -> list[str]:
    """Drop the metrics that dreamloom lacks, and the data sets that have no other."""
    notes = []
    for name, dataset in list(datasets.items()):
        if not isinstance(dataset, dict):
            continue
        key, asked = (
            f"eval.datasets.{name}",
            dataset.get("metrics") or (["fid"] if generates else ["psnr", "ssim", "rfid"]),
        )
        asked = asked if isinstance(asked, list) else [asked]
        dataset["metrics"] = [metric for metric in asked if metric in METRICS]
        if missing := [str(metric) for metric in asked if metric not in METRICS]:
            notes.append(f"{key}.metrics: not computed: {', '.join(missing)}")
        if not dataset["metrics"]:
            del datasets[name]
            continue
        references = dataset.get("reference_npz")
        if isinstance(references, list):
            dataset["reference_npz"] = references[0] if references else None
            notes += [f"{key}.reference_npz: only the first file is used"] * (len(references) > 1)
        if "fid" in asked and not dataset.get("reference_npz"):
            notes.append(f"{key}.reference_npz: unset, so fid compares with this data set, not published statistics")
        notes += translate_dataset(dataset, key)
    return notes
