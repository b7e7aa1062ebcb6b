"""The recipe `video` on recordings of a MuJoCo arm from up to three calibrated cameras of different sizes.

    python benchmarks/arm.py --seeds 1 2

The recordings are plain MP4 files with a table of actions. The actions are joint velocities, and no state is recorded,
so the model must infer the pose from the frames. The arm can push a ball. Each camera is missing from a quarter of the
episodes. Further KEY=VALUE overrides go after --set. Each run has its own folder, so the script can resume.
"""

import argparse
import json
import os
import time
from pathlib import Path

import av
import numpy as np
import torch

import dreamloom

SIZES = {"front": (96, 128), "side": (72, 128), "top": (42, 42)}
EPISODES, FRAMES, FPS = 100, 60, 10
ACTIONS = "action_shoulder,action_elbow,action_wrist"
SCENE = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0" integrator="implicitfast"/>
  <visual><quality shadowsize="0" offsamples="4"/><headlight ambient=".4 .4 .4"/></visual>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1=".2 .25 .3" rgb2=".3 .35 .4" width="64" height="64"/>
    <material name="floor" texture="tiles" texrepeat="3 3"/>
  </asset>
  <default><joint damping="0.1" armature="0.05"/><velocity kv="8" gear="1" ctrlrange="-2 2"/></default>
  <worldbody>
    <light pos="0 -1 3" castshadow="false"/>
    <geom type="plane" size="2 2 .1" material="floor" contype="0" conaffinity="0"/>
    <camera name="front" pos="0 -0.9 0.9" xyaxes="1 0 0 0 0.6 0.8" fovy="50"/>
    <camera name="side" pos="1.2 0.1 0.6" xyaxes="0 1 0 -0.4 0 0.92" fovy="40"/>
    <camera name="top" pos="0 0.1 1.5" fovy="50"/>
    <body pos="0 0.35 0.08">
      <joint name="shoulder" axis="0 0 1" range="-80 80"/>
      <geom type="capsule" fromto="0 0 0 0 -0.35 0" size="0.07" rgba=".95 .55 .1 1" mass="0.5"/>
      <body pos="0 -0.35 0">
        <joint name="elbow" axis="0 0 1" range="-110 110"/>
        <geom type="capsule" fromto="0 0 0 0 -0.25 0" size="0.06" rgba=".9 .9 .9 1" mass="0.3"/>
        <body pos="0 -0.25 0">
          <joint name="wrist" axis="1 0 0" range="-90 0"/>
          <geom type="capsule" fromto="0 0 0 0 -0.15 0" size="0.05" rgba=".9 .15 .15 1" mass="0.1"/>
        </body>
      </body>
    </body>
    <body pos="0 0 0.08">
      <joint type="slide" axis="1 0 0" range="-0.55 0.55" damping="1" armature="0"/>
      <joint type="slide" axis="0 1 0" range="-0.4 0.4" damping="1" armature="0"/>
      <geom type="sphere" size="0.08" rgba=".2 .8 .3 1" mass="0.1"/>
    </body>
  </worldbody>
  <actuator><velocity joint="shoulder"/><velocity joint="elbow"/><velocity joint="wrist"/></actuator>
</mujoco>
"""


def write_video(path: Path, frames: list[np.ndarray]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"crf": "16"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def record(folder: Path, seed: int) -> None:
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    import mujoco

    model, random = mujoco.MjModel.from_xml_string(SCENE), np.random.default_rng(seed)
    data, renderers = mujoco.MjData(model), {name: mujoco.Renderer(model, *size) for name, size in SIZES.items()}
    for episode in range(EPISODES):
        mujoco.mj_resetData(model, data)
        data.qpos[:] = random.uniform(*model.jnt_range.T)
        mujoco.mj_step(model, data, 50)  # Settle, since the ball may start inside the arm.
        cameras = [name for name in SIZES if random.random() > 0.25] or list(SIZES)
        frames, actions = {name: [] for name in cameras}, []
        for step in range(FRAMES):
            for name in cameras:
                renderers[name].update_scene(data, name)
                frames[name].append(renderers[name].render())
            change = random.random(3) < (0.25 if step else 1)
            data.ctrl[:] = np.where(change, random.uniform(-2, 2, 3), data.ctrl)
            actions.append(data.ctrl.copy())
            mujoco.mj_step(model, data, round(1 / FPS / model.opt.timestep))
        path = folder / f"episode{episode}"
        path.mkdir(parents=True, exist_ok=True)
        np.savetxt(path / "actions.csv", actions, "%.4f", ",", header=ACTIONS, comments="")
        for name in cameras:
            write_video(path / f"{name}.mp4", frames[name])
    calibration = {}
    for name, (height, width) in SIZES.items():
        focal, pose = height / 2 / np.tan(np.radians(model.camera(name).fovy[0]) / 2), np.eye(4)
        # MuJoCo's cameras look along −z with y up, and OpenCV's along z with y down.
        pose[:3, :3], pose[:3, 3] = data.camera(name).xmat.reshape(3, 3) * [1, -1, -1], data.camera(name).xpos
        intrinsics = [[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]]
        calibration[name] = {"intrinsics": intrinsics, "camera_to_world": pose.tolist()}
        renderers[name].close()
    (folder / "calibration.json").write_text(json.dumps(calibration))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="each has its own recordings")
    parser.add_argument("--recipe", default="video", choices=["video", "video-transformer"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/arm"))
    args = parser.parse_args()
    for seed in args.seeds:
        name = "-".join([args.recipe, *args.set, f"seed{seed}"]).replace("/", "_")
        data, folder = args.out / f"data{seed}", args.out / name
        if not (data / "calibration.json").exists():
            record(data, seed)
        if not (path := folder / "eval" / "benchmark.json").exists():
            began = time.monotonic()
            settings = [f"dataset.data_dir={data}", f"training.global_seed={seed}", *args.set]
            dreamloom.train(args.recipe, settings, folder)
            path.write_text(
                json.dumps({"minutes": (time.monotonic() - began) / 60, "threads": torch.get_num_threads()})
            )
        scores, timing = (json.loads(each.read_text()) for each in (folder / "eval" / "scores.json", path))
        print(f"\nSeed {seed}: {timing['minutes']:.1f} minutes on {timing['threads']} thread(s). PSNR 8 steps ahead:")
        print("| Camera | Model | Repeating the last frame | Shuffled actions |\n|---|---|---|---|")
        for name, own in {"all": scores, **scores["cameras"]}.items():
            keys = ("psnr_by_horizon", "psnr_repeat_last_by_horizon", "psnr_shuffled_actions_by_horizon")
            print(f"| {name} |", *(f"{own[key][scores['horizons'].index(8)]:.1f} |" for key in keys))


if __name__ == "__main__":
    main()
