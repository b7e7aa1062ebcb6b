"""The recipe `rae` on real robot frames: one encoder block against all, without and with the GAN loss.

    python benchmarks/droid.py FOLDER

FOLDER holds DROID episodes as videos/{train,val}/EPISODE/CAMERA.mp4. The scores are of the episodes in `val`.
Further KEY=VALUE overrides go after --set. Each run has its own folder, so the script can resume.
"""

import argparse
import json
from pathlib import Path

import av
import torch

import dreamloom
from dreamloom.datasets.images.decode import decode_picture
from dreamloom.report.pictures import write_grid

SIZE = (70, 112)
LAYERS = {"last block": "[-1]", "all 12 blocks": "null"}
EVERY = {"train": 2, "val": 8}


def write_frames(source: Path, folder: Path) -> None:
    for video in sorted((source / "videos").glob("*/*/*.mp4")):
        split = video.parents[1].name
        (folder / split).mkdir(parents=True, exist_ok=True)
        with av.open(video) as container:
            for number, frame in enumerate(container.decode(video=0)):
                path = folder / split / f"{video.parent.name}-{video.stem}-{number}.png"
                if number % EVERY[split] == 0 and not path.exists():
                    frame.to_image().resize(SIZE[::-1]).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/droid"))
    args = parser.parse_args()
    write_frames(args.folder, args.out / "frames")
    paths = sorted((args.out / "frames" / "val").iterdir())
    shown = torch.stack([torch.tensor(decode_picture(path.read_bytes())) for path in paths[:: len(paths) // 6][:6]])
    rows, table = [("real", shown.numpy())], []
    for name, layers in LAYERS.items():
        for gan in (False, True):
            label = f"{name}, {'with' if gan else 'no'} GAN"
            folder = args.out / "-".join([label.replace(",", "").replace(" ", "-"), *args.set])
            if not (folder / "eval" / "scores.json").exists():
                settings = [f"dataset.data_dir={args.out / 'frames'}", f"training.image_size={max(SIZE)}"]
                settings += [f"stage_1.params.layers={layers}", *([] if gan else ["gan.loss.disc_weight=0"])]
                dreamloom.train("rae", [*settings, *args.set], folder)
            autoencoder = dreamloom.load(folder, ["training.device=cpu"]).autoencoder
            rows.append((label, autoencoder.decode(autoencoder.encode({"image": shown}))["image"].numpy()))
            scores = json.loads((folder / "eval" / "scores.json").read_text())["datasets"]["heldout"]
            table.append([label, *(f"{value:.4g}" for value in scores.values())])
    write_grid(args.out / "comparison.png", rows)
    for line in (["Latent and loss", *scores], ["---"] * (len(scores) + 1), *table):
        print("|", " | ".join(line), "|")
    print("The pictures are in", args.out / "comparison.png")


if __name__ == "__main__":
    main()
