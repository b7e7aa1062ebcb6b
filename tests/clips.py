"""Small recordings in every format, whose frames show their own numbers."""

import io
import json
import pickle
from fractions import Fraction

import av
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from pictures import write
from PIL import Image

import dreamloom
from dreamloom.cli.datasets import import_dataset
from dreamloom.data.store import EpisodeStore

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def numbered(number, size=(32, 48)):
    """Eight stripes that are the number's bits, which survive any codec."""
    stripes = np.unpackbits(np.uint8(number))[np.arange(size[1]) * 8 // size[1]] * 255
    return np.tile(stripes[None, :, None], (size[0], 1, 3)).astype(np.uint8)


def numbers_of(frames):
    width = frames.shape[2]
    return np.packbits(frames[:, 4, (2 * np.arange(8) + 1) * width // 16, 0] > 128, 1)[:, 0].tolist()


def write_video(path, frames, fps=10, times=None, codec="libx264", rotation=0, mirrored=False, **options):
    """`frames` are pictures, or numbers to show. `times` are in seconds."""
    frames = [each if np.ndim(each) else numbered(each) for each in frames]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        x264 = {"crf": "10", "g": "40", "x264-params": "mbtree=0"}  # Otherwise tiny videos differ from run to run.
        settings = {"libx264": x264, "libsvtav1": {"preset": "12"}}.get(codec, {})
        stream = container.add_stream(codec, rate=fps, options=settings)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        if times is not None:
            stream.time_base = stream.cctx.time_base = Fraction(1, 1000)
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_json(path, value):
    write(path, json.dumps(value).encode())


def write_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def jpeg(picture):
    content = io.BytesIO()
    Image.fromarray(picture).save(content, "jpeg", quality=95)
    return content.getvalue()


def write_lerobot(folder, episodes=3, length=4, shared=True, dropped=None, codec="libx264", size=(32, 48), **info):
    """Row n's frame shows n, and its action is (n, −n). Times are jittered in the table and in the video."""
    rows, camera, random = np.arange(episodes * length), "observation.images.top", np.random.default_rng(0)
    jitter = random.uniform(0, 0.02, (2, len(rows))) * (rows > 0)
    columns = {
        "index": rows,
        "episode_index": rows // length,
        "timestamp": (rows % length / 10 + jitter[0]).astype(np.float32),
        "task_index": rows // length % 2,
        "action": np.stack([rows, -rows], 1).astype(np.float32).tolist(),
        "observation.state": (rows / 2).astype(np.float32),
        "next.reward": np.ones(len(rows)),
    }
    listed = [{"episode_index": number, "length": length} for number in range(episodes)]
    if shared:
        paths = {
            "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
            "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        }
        write_parquet(folder / "data/chunk-000/file-000.parquet", columns)
        kept = rows[rows != dropped]
        path, frames = folder / f"videos/{camera}/chunk-000/file-002.mp4", [numbered(n, size) for n in kept]
        write_video(path, frames, times=kept / 10 + jitter[1, kept], codec=codec)
        for each, first in zip(listed, rows[::length].tolist(), strict=True):
            each |= {"dataset_from_index": first, "dataset_to_index": first + length}
            each |= {f"videos/{camera}/file_index": 2, f"videos/{camera}/from_timestamp": first / 10}
        write_parquet(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed).to_pydict())
        write_parquet(folder / "meta/tasks.parquet", {"task_index": [0, 1], "__index_level_0__": ["push", "pull"]})
    else:
        paths = {
            "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
            "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        }
        for number, own in enumerate(np.split(rows, episodes)):
            chunk, name = f"chunk-{number // 2:03d}", f"episode_{number:06d}"
            write_parquet(folder / f"data/{chunk}/{name}.parquet", pa.table(columns).take(own).to_pydict())
            write_video(folder / f"videos/{chunk}/{camera}/{name}.mp4", own)
        tasks = [{"task_index": index, "task": task} for index, task in enumerate(["push", "pull"])]
        for name, lines in (("episodes", listed), ("tasks", tasks)):
            write(folder / f"meta/{name}.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode())
    features = {camera: {"dtype": "video"}, "action": {"dtype": "float32", "shape": [2]}}
    write_json(folder / "meta/info.json", {"fps": 10, "chunks_size": 2, "features": features} | paths | info)
    return folder


def write_trajectory(folder, poses, frames, protocol=4):
    for number, frame in enumerate(frames):
        write(folder / f"{number}.jpg", jpeg(frame))
    write(folder / "traj_data.pkl", pickle.dumps({"position": poses[:, :2], "yaw": poses[:, 2]}, protocol))


def imported(source, *overrides):
    out = source.with_name(f"{source.name}-store{len(list(source.parent.iterdir()))}")
    import_dataset(source, out, list(overrides))
    return EpisodeStore(out)


def accounted(summary, status):
    """The counts of what was "used" or "skipped", by unit and reason."""
    units = summary["account"].items()
    return {unit: {group["reason"]: group["count"] for group in each[status]} for unit, each in units if each[status]}


def raw_actions(store, number):
    """In the data's own units."""
    from dreamloom.envs.spaces import Spaces

    return Spaces.from_spec(store.spec).action.decode(store.episode(number)["action"][1:])


def bar(place, size):
    """A bright bar on black, at a place between 0 and 1."""
    across = (np.arange(size[1]) + 0.5) / size[1]
    row = 255 * np.exp(-(((across - 0.15 - 0.7 * place) / 0.15) ** 2))
    return np.tile(row[None, :, None], (size[0], 1, 3)).astype(np.uint8)


def write_robots(folder, episodes=12, length=16):
    """The first action moves a bar. Cameras, sizes, actions and texts differ between episodes."""
    random = np.random.default_rng(0)
    for number in range(episodes):
        path, actions, places = folder / f"run{number}", random.uniform(-1, 1, (length, 2)), [random.random()]
        for action in actions[:-1]:
            places.append(np.clip(places[-1] + 0.3 * action[0], 0, 1))
        sizes = [{"front": (16, 32), "side": (16, 16)}, {"front": (16, 32)}, {"front": (16, 24), "side": (16, 16)}]
        for camera, size in sizes[number % 3].items():
            write_video(path / f"{camera}.mp4", [bar(place, size) for place in places])
        if number < episodes - 1:
            names = ["action_push", "action_grip"][: 1 + number % 2]
            write_json(path / "actions.json", dict(zip(names, actions.T.tolist(), strict=False)))
    pose = np.eye(4).tolist()
    front = {"intrinsics": [[20, 0, 15.5], [0, 20, 7.5], [0, 0, 1]], "camera_to_world": pose}
    write_json(folder / "calibration.json", {"front": front})
    return folder


def recording_settings(data, encoder):
    return {
        "dataset.data_dir": data,
        "stage_1.params": {"encoder_name": encoder, "decoder_width": 16, "decoder_depth": 1, "noise_tau": 0.1},
        "stage_2.params": {"hidden_size": [32, 32], "depth": [1, 0], "num_heads": [2, 2]},
        "agent": {"autoencoder_updates": 3, "world_model_updates": 3},
        "training": {"epochs": 2, "device": "cpu"},
        "eval": {"windows": 8, "horizon": 2, "long_horizon": 4, "goals": 2},
    }


def train_recordings(out, data, encoder, overrides=None, recipe="video-transformer"):
    settings = recording_settings(data, encoder)
    if (overrides or {}).get("stage_1.target"):
        settings |= {"stage_1.params": {}, "features.encoder_name": encoder}
    return dreamloom.train(recipe, settings | (overrides or {}), out, progress=False)


def warp_settings(data, encoder):
    return {
        "dataset.data_dir": str(data),
        "stage_2.params": {"horizon": 2, "code": 8, "width": 32, "channels": 8},
        "agent.world_model_updates": 3,
        "training": {"epochs": 2, "batch_size": 12},
        "features.encoder_name": encoder,
        "eval": {"windows": 8, "horizon": 2, "long_horizon": 4},
    }


def train_warp(out, data, encoder, overrides=None):
    settings = warp_settings(data, encoder) | {"training.device": "cpu"} | (overrides or {})
    return dreamloom.train("video", settings, out, progress=False)
