"""The recipes `rae` and `generate` on crops of photos: patch seams, the GAN loss and distillation.

    python benchmarks/photos.py PHOTO [PHOTO ...]

Every fourth photo, in order of name, is held out from training and scores the decoders. Samples are scored against new
crops of the training photos, each of which is a class. Fréchet distances are on DINOv2-small, whose blocks the losses
use too, and on ResNet-50, which nothing trains against. Further KEY=VALUE overrides go after --set. Each run has its
own folder, so the script can resume.
"""

import argparse
import functools
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

import dreamloom
from dreamloom.datasets.images.sets import ImageSample
from dreamloom.nn.image_metrics import psnr
from dreamloom.nn.pretrained.features import EncoderDistance, EncoderEmbedding
from dreamloom.nn.pretrained.vision import IMAGENET, VisionEncoder, as_floats, normalise
from dreamloom.report.pictures import write_grid

SIDE, BATCH, SHOWN, SAMPLES_A_CLASS = 56, 63, 12, 12
NO_GAN = "gan.loss.disc_weight=0"
DECODER = ["training.epochs=4", "training.batch_size=16", NO_GAN]  # It ends before the perceptual term starts.
FORK = [
    *("training.epochs=2", "training.batch_size=16"),
    *("training.scheduler.base_lr=2e-3", "training.scheduler.warmup_epochs=0.1"),
    *("gan.loss.lpips_start=0", "gan.loss.disc_upd_start=0", "gan.loss.disc_start=0.3"),
]
FORKS = {"perceptual": NO_GAN, "gan-first-blocks": "gan.arch.heads=null", "gan-all-depths": "gan.arch.heads=4"}
GENERATOR = ["stage_2.training.epochs=8", "stage_2.training.batch_size=32"]
STUDENT = ["distill.training.epochs=2", "distill.training.virtual_epoch_steps=96", "distill.training.batch_size=32"]


def write_crops(photo: Path, folder: Path, count: int, seed: tuple[int, int]) -> None:
    """Write squares of a quarter to the whole of the photo's shorter side, half of them mirrored."""
    folder.mkdir(parents=True, exist_ok=True)
    image = Image.open(photo)
    image.thumbnail((512, 512))
    image, rng = image.convert("RGB"), np.random.default_rng(seed)
    for number in range(count):
        side = min(image.size) * 4 ** -rng.random()
        left, top = (rng.random() * (length - side) for length in image.size)
        crop = image.resize((SIDE, SIDE), Image.Resampling.LANCZOS, (left, top, left + side, top + side))
        (ImageOps.mirror(crop) if rng.random() < 0.5 else crop).save(folder / f"{photo.stem}-{number}.png")


def write_data(photos: list[Path], folder: Path) -> None:
    for index, photo in enumerate(sorted(photos, key=lambda photo: photo.name)):
        if index % 4 == 3:
            write_crops(photo, folder / "heldout", 42, (index, 0))
        else:
            write_crops(photo, folder / "train" / photo.stem, 120, (index, 0))
            write_crops(photo, folder / "fresh" / photo.stem, 24, (index, 1))


def read_crops(folder: Path) -> Tensor:
    return torch.tensor(np.stack([np.array(Image.open(path)) for path in sorted(folder.rglob("*.png"))]))


@functools.cache
def networks() -> tuple[VisionEncoder, torch.nn.Module]:
    return VisionEncoder("facebook/dinov2-small", ""), transformers.AutoModel.from_pretrained("microsoft/resnet-50")


def embed(images: Tensor) -> dict[str, Tensor]:
    (dino, resnet), batches = networks(), as_floats(images).split(BATCH)
    return {
        "DINOv2": torch.cat([EncoderEmbedding(dino)(each) for each in batches]),
        "ResNet": torch.cat([resnet(normalise(each, IMAGENET)).pooler_output.flatten(1) for each in batches]),
    }


def frechet(one: Tensor, other: Tensor) -> float:
    """Return the Fréchet distance from the samples themselves, which is faster if they are fewer than the features."""
    a, b = ((each.double() - each.mean(0)) / (len(each) - 1) ** 0.5 for each in (one, other))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return ((one.mean(0) - other.mean(0)).square().sum() + spread).item()


def mean_psnr(images: Tensor, targets: Tensor) -> float:
    return psnr((as_floats(images) - as_floats(targets)).square().mean((1, 2, 3))).mean().item()


def seam_ratio(images: Tensor, targets: Tensor, patch: int) -> float:
    """Return the mean |difference| of neighbouring pixels' errors across patch borders, over that inside patches."""
    errors = as_floats(images) - as_floats(targets)
    steps = errors.diff(dim=2).abs().mean((0, 1, 3)) + errors.diff(dim=3).abs().mean((0, 1, 2))
    border = torch.arange(1, SIDE) % patch == 0
    return (steps[border].mean() / steps[~border].mean()).item()


def show(name: str, scores: dict[str, float]) -> None:
    print(f"{name:<20}", *(f"{key} {value:.4g}" for key, value in scores.items()), sep="  ", flush=True)


@torch.no_grad()
def score_decoders(runs: list[Path], crops: Path, sheet: Path) -> None:
    real = read_crops(crops)
    views = [dreamloom.load(run, ["training.device=cpu"]).autoencoder.views["image"] for run in runs]
    tokens, reference = torch.cat([views[0].tokens(each) for each in real.split(BATCH)]), embed(real)
    rows = {"real": real}
    for run, view in zip(runs, views, strict=True):
        rows[run.name] = decoded = view.decode(view.standardise(tokens))
        scores = {"PSNR": mean_psnr(decoded, real), "seam ratio": seam_ratio(decoded, real, view.decoder.patch)}
        scores["perceptual"] = EncoderDistance(networks()[0], 2)(as_floats(decoded), as_floats(real)).mean().item()
        show(run.name, scores | {f"rFD {key}": frechet(each, reference[key]) for key, each in embed(decoded).items()})
    write_grid(sheet, [(name, each[:: len(each) // SHOWN].numpy()) for name, each in rows.items()])


@torch.no_grad()
def score_samplers(samplers: dict[str, tuple[Path, list[str]]], crops: Path, sheet: Path) -> None:
    """Score each run with its overrides, from the same noise. The first is the teacher."""
    reference, rows, features = embed(read_crops(crops)), {}, []
    for name, (run, overrides) in samplers.items():
        models = dreamloom.load(run, ["training.device=cpu", *overrides]).sampling_models()
        asked = [ImageSample(None, label, None) for label in models.info.classes] * SAMPLES_A_CLASS
        batches = (range(start, min(start + BATCH, len(asked))) for start in range(0, len(asked), BATCH))
        rows[name] = torch.cat([models.generate([asked[n] for n in numbers], numbers, 1) for numbers in batches])
        features.append(embed(rows[name]))
        scores = {f"FD {key}": frechet(each, reference[key]) for key, each in features[-1].items()}
        scores["FD DINOv2 to the teacher"] = frechet(features[-1]["DINOv2"], features[0]["DINOv2"])
        show(name, scores | {"PSNR to the teacher": mean_psnr(rows[name], next(iter(rows.values())))})
    write_grid(sheet, [(name, each[:SHOWN].numpy()) for name, each in rows.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/photos"))
    args = parser.parse_args()
    if len(args.photos) < 4:
        parser.error("Give at least four photos, since every fourth is held out.")
    data = args.out / "crops"
    if not (data / "heldout").exists():
        write_data(args.photos, data)

    def train(recipe: str, name: str, *settings: str) -> Path:
        shared = [f"dataset.data_dir={data / 'train'}", "dataset.heldout=0", "eval.num_samples=16"]
        return dreamloom.train(recipe, [*shared, *settings, *args.set], args.out / name).path

    plain = train("rae", "no-overlap", *DECODER, "stage_1.params.decoder_overlap=0")
    overlap = train("rae", "overlap", *DECODER)
    forks = [train("rae", name, f"stage_1.ckpt={overlap}", *FORK, setting) for name, setting in FORKS.items()]
    teacher = train("generate", "teacher", f"stage_1.ckpt={forks[0]}", *GENERATOR)
    samplers = {f"{steps} guided": (teacher, [f"sampler.num_steps={steps}"]) for steps in (16, 4, 1)}
    for steps in (4, 1):
        if not (folder := args.out / f"student-{steps}").exists():
            shutil.copytree(teacher, folder)
        samplers[f"{steps} distilled"] = train("generate", folder.name, f"distill.steps={steps}", *STUDENT), []
    score_decoders([plain, overlap, *forks], data / "heldout", args.out / "decoders.png")
    score_samplers(samplers, data / "fresh", args.out / "samplers.png")
    print("The pictures are in", args.out)


if __name__ == "__main__":
    main()
