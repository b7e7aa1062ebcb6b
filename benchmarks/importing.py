"""`dreamloom data import` against bare decoding and resizing, and its peak memory at ten times the data.

    python benchmarks/importing.py FOLDER

FOLDER is any data set of MP4 files. The bare loop uses the importer's decoder and scaler and writes nothing.
"""

import argparse
import logging
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from peak import peak_megabytes_of

from dreamloom.config.schema import DatasetConfig
from dreamloom.datasets.recordings.importer import import_episodes
from dreamloom.datasets.recordings.scan import DatasetScan


def bare(folder: Path, size: int, out: Path) -> None:
    for path in sorted(folder.rglob("*.mp4")):
        with av.open(path) as container:
            stream, scaler = container.streams.video[0], VideoReformatter()
            stream.thread_type, shrink = "AUTO", min(size / max(stream.width, stream.height), 1)
            width, height = round(stream.width * shrink), round(stream.height * shrink)
            for frame in container.decode(stream):
                scaler.reformat(frame, width, height, "rgb24", interpolation="AREA").to_ndarray()


def whole_import(folder: Path, size: int, out: Path) -> None:
    import_episodes(DatasetScan(DatasetConfig(data_dir=str(folder)), size, lambda *_: None), out, lambda *_: None)


def peak_megabytes(folder: Path, copies: int, size: int) -> float:
    with tempfile.TemporaryDirectory() as work:
        for number in range(copies):
            shutil.copytree(folder, f"{work}/data/{number}")
        return peak_megabytes_of(
            "data", "import", f"{work}/data", "--out", f"{work}/store", f"training.image_size={size}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[70, 256], help="values of training.image_size")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-memory", action="store_true")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Longer side | Bare, s | Import, s | Speed against bare |\n|---|---|---|---|")
    for size in args.sizes:
        seconds = {bare: [], whole_import: []}
        for _ in range(args.repeats):  # Alternate, so that changes in the machine's load affect both.
            for function, times in seconds.items():
                with tempfile.TemporaryDirectory() as out:
                    began = time.perf_counter()
                    function(args.folder, size, Path(out))
                    times.append(time.perf_counter() - began)
        theirs, ours = map(statistics.median, seconds.values())
        print(f"| {size} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.0%} |", flush=True)
    if not args.no_memory:
        one, ten = (peak_megabytes(args.folder, copies, max(args.sizes)) for copies in (1, 10))
        print(f"\nPeak memory at {max(args.sizes)} pixels: {one:.0f} MB, and {ten:.0f} MB for ten copies")


if __name__ == "__main__":
    main()
