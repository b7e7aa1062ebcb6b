"""Each feature through each interface that users call, beside a peer or a limit that is timed in the same run.

    python benchmarks/speed.py commands smoke language
    python benchmarks/speed.py runs --runs runs/demo runs/walker
    python benchmarks/speed.py training transformer --set training.device=cuda

`runs` times trained agents through Python, Gymnasium and ONNX, alone and in a batch. `training` times each model's
updates while they read from disk. benchmarks/play.py times the page. With OMP_NUM_THREADS=1 on a CPU, times are
processor time, which other work disturbs less.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import av
import numpy as np
import psutil
import torch
from PIL import Image
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import dreamloom
from dreamloom.agents.evaluation.speed import MATMUL_SIDE
from dreamloom.config.catalog import product_of, recipes
from dreamloom.config.layers import parse_overrides
from dreamloom.config.resolve import resolve
from dreamloom.config.schema import OptimizerConfig, RepaConfig
from dreamloom.core.devices import choose_device, synchronize
from dreamloom.language.agent import BatchGenerator, GenerationConfig, LanguageAgent
from dreamloom.models.rae.ddt import DecoupledTransformer
from dreamloom.models.rae.generator import Condition, ConditionSpec, NoisyBatch
from dreamloom.nn.flow import Flow
from dreamloom.training.learner import Learner, compiled
from dreamloom.training.muon import GMuon

BATCH, HORIZON, WARM_UPDATES, TIMED_UPDATES = 64, 8, 8, 20
DECODE = "import av, glob, sys; [list(av.open(each).decode(video=0)) for each in glob.glob(sys.argv[1] + '/*.mp4')]"


def clock() -> float:
    if os.environ.get("OMP_NUM_THREADS") != "1" or torch.cuda.is_available():
        return time.perf_counter()
    return time.process_time() + sum(psutil.Process().cpu_times()[2:4])  # with the children that have ended


def timed(work: Callable[[], object], repeats: int = 15) -> float:
    """Return the median seconds of a call. Unless there is only one, a first call warms up."""
    seconds = []
    for _ in range(repeats + (repeats > 1)):
        began = clock()
        work()
        synchronize(choose_device("auto"))
        seconds.append(clock() - began)
    return statistics.median(seconds[-repeats:])


def show(work: str, seconds: float, beside: str, theirs: float) -> None:
    ours, other = (f"{each:.1f} s" if each >= 1 else f"{1e3 * each:.3g} ms" for each in (seconds, theirs))
    print(f"| {work} | {ours} | {beside} | {other} | {seconds / theirs:.2f} |", flush=True)


def python(*arguments: object, status: int = 0) -> Callable[[], None]:
    def run() -> None:
        result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
        if result.returncode != status:
            sys.exit(result.stderr)

    return run


command = functools.partial(python, "-m", "dreamloom")


def write_data(folder: Path, episodes: int) -> Path:
    """Write a drifting texture as videos with actions, and their first frames as two classes of pictures."""
    random, videos = np.random.default_rng(0), folder / f"videos-{episodes}"
    videos.mkdir()
    for number in range(episodes):
        texture = np.array(Image.fromarray(random.integers(256, size=(12, 20, 3), dtype=np.uint8)).resize((320, 192)))
        moves = random.integers(-8, 9, 60)
        np.savetxt(videos / f"{number}.csv", moves, header="action", comments="", fmt="%d")
        with av.open(videos / f"{number}.mp4", "w") as file:
            stream = file.add_stream("libx264", 10, width=320, height=192)
            for shift in moves.cumsum() - moves:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, shift, 1), "rgb24")))
            file.mux(stream.encode())
        (pictures := folder / f"pictures-{episodes}" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        for shift in range(0, 320, 20):
            Image.fromarray(np.roll(texture, shift, 1)[:, :192]).save(pictures / f"{number}-{shift}.jpg")
    return videos


def data_for(recipe: str, videos: Path) -> list[str]:
    if product_of(recipe) == "images":
        return [f"dataset.data_dir={videos.with_name(videos.name.replace('videos', 'pictures'))}"]
    return [f"dataset.data_dir={videos}"] * recipe.startswith(("video", "clone"))


def commands(folder: Path, args: argparse.Namespace) -> None:
    start = timed(python("-c", "import numpy"), 3)
    show("A config mistake", timed(command("train", "atari", "env.stesp=1", status=2), 3), "Importing NumPy", start)
    for episodes in (3, 60):
        videos = write_data(folder, episodes)
        decoding = timed(python("-c", DECODE, videos), 1)
        for name, *options in (["inspect"], ["import", "--out", folder / f"store-{episodes}"]):
            seconds = timed(command("data", name, videos, *options), 1)
            show(f"`data {name}`, {episodes} videos", seconds, "Decoding them in PyAV", decoding)


def smoke(folder: Path, args: argparse.Namespace) -> None:
    videos, start = write_data(folder, 6), timed(python("-c", "import torch"), 1)
    for recipe in args.recipes or [each for each in recipes() if each != "navigation" and not each.endswith("gpu")]:
        train = command("train", recipe, *data_for(recipe, videos), *args.set, "--smoke", "--out", folder / recipe)
        show(f"`train {recipe} --smoke`", timed(train, 1), "Importing torch", start)


def runs(folder: Path, args: argparse.Namespace) -> None:
    left, right = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE)
    rate = 2 * MATMUL_SIDE**3 / timed(lambda: left @ right, 3)

    def show_with_limit(work: str, call: Callable[[], object]) -> None:
        with FlopCounterMode(display=False) as counter:
            call()
        show(work, timed(call), "Its FLOPs at the float32 matmul rate", counter.get_total_flops() / rate)

    for number, path in enumerate(args.runs):
        run, out = dreamloom.load(path, args.set), folder / f"export-{number}"
        name, episode = f"`{run.config.recipe}`", dreamloom.Episodes(path)[0]
        export = timed(command("export", path, "--out", out, "--starting-frames"), 1)
        show(f"{name}: `export`", export, "Opening the run", timed(python("-c", OPEN, path), 1))
        for size, latents in ((1, False), (BATCH, False), (BATCH, True)):
            env = run.make_vector_env(size, latents=latents)
            env.reset(seed=0)
            work = f"{name}: a step of `make_vector_env({size}{', latents=True' * latents})`"
            show_with_limit(work, lambda env=env: env.step(env.action_space.sample()))
        observation = run.make_env().reset(seed=0)[0]
        start = run.encode(torch.utils._pytree.tree_map(lambda each: np.array(each)[None, None], observation))
        plans = np.repeat(episode.actions[None, :HORIZON], BATCH, 0)
        with torch.no_grad():
            roll_out = functools.partial(run.rollout, start, plans, decode=False)
            show_with_limit(f"{name}: `rollout`, {BATCH} × {HORIZON} steps", roll_out)
        if run.policy is not None:
            act = functools.partial(run.make_policy(), observation)
            show(f"{name}: a step of `make_policy()`", timed(act), "`policy.onnx`", onnx_step(out / "policy.onnx"))


OPEN = "import dreamloom, sys; dreamloom.load(sys.argv[1])"


def onnx_step(path: Path) -> float:
    """Time a batch of one in ONNX Runtime, with frames of any size at 96 pixels."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, inputs = onnxruntime.InferenceSession(path, options), {}
    for each in session.get_inputs():
        shape = [1, *(side if isinstance(side, int) else 96 for side in each.shape[1:])]
        inputs[each.name] = np.zeros(shape, each.type[7:-1].replace("float", "float32"))
    return timed(lambda: session.run(None, inputs))


def language(folder: Path, args: argparse.Namespace) -> None:
    """Both sides generate the same number of tokens from random prompts. Memory is inserted at the prompt's end."""
    agent = LanguageAgent(resolve({"recipe": "memory"}, parse_overrides(args.set)))
    reasoner, count = agent.reasoner, agent.max_new_tokens
    reasoner.chat.ends.clear()
    for rows, length, temperature in ((1, 32, 0.0), (8, 128, 1.0)):  # A reply, and a group of GRPO.
        prompts = torch.randint(100, 10_000, (1, length), device=reasoner.device).repeat(rows, 1)
        decoding, asked = GenerationConfig(temperature=temperature), dict(enumerate(prompts.tolist()))

        def reply(decoding: GenerationConfig = decoding, asked: dict = asked) -> None:
            reasoner.kept_prefix = (None, {})
            BatchGenerator(agent, decoding, list(asked)).reply(asked)

        ours = timed(reply, 2)
        reasoner.use(None)
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": temperature > 0, "pad_token_id": 0}
        generate = functools.partial(reasoner.model.generate, prompts, attention_mask=prompts > 0, **options)
        show(f"{rows} × {count} tokens with memory", ours, "transformers' `generate`, without", timed(generate, 2))


def training(folder: Path, args: argparse.Namespace) -> None:
    videos, update = write_data(folder, 12), Learner.update

    def measured(recipe: str, learner: Learner) -> None:
        """Time a learner's updates once they have warmed up, and skip its later ones."""
        if learner.updates < WARM_UPDATES:
            return update(learner)
        if learner.updates == WARM_UPDATES:
            work, step = f"`{recipe}`: an update of the {learner.name}", functools.partial(update, learner)
            seconds = timed(lambda: [step() for _ in range(TIMED_UPDATES)], 1) / TIMED_UPDATES
            on_gpu = learner.accelerator.device.type == "cuda"
            with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
                step()
            busy = sum(each.self_device_time_total if on_gpu else each.self_cpu_time_total for each in trace.events())
            show(work, seconds, "The time in its kernels", busy / 1e6)
        learner.updates += 1

    for recipe in args.recipes or ("control", "video", "clone", "rae", "generate"):
        settings = [*data_for(recipe, videos), "eval.kind=none", *args.set]
        settings += ["env.id=dm_control/walker-walk-v0", "env.steps=2000"] * (recipe == "control")
        settings += ["training.epochs=1"] * recipe.startswith(("video", "clone"))
        with mock.patch.object(Learner, "update", lambda own, recipe=recipe: measured(recipe, own)):
            dreamloom.train(recipe, settings, folder / recipe, progress=False)


def transformer(folder: Path, args: argparse.Namespace) -> None:
    """Time RAEv2's published transformer, compiled and in bfloat16. A CPU gets one that is 16 times as narrow."""
    device = choose_device("auto")
    scale, rows = (1, 32) if device.type == "cuda" else (16, 2)
    widths, heads = ((1440, 2048), (args.heads, 16)) if scale == 1 else ((96, 128), (2, 2))
    with device:
        x, noise = torch.randn(2, rows, 256, 1024 // scale)
        labels, t, condition = torch.randint(1000, (rows,)), torch.rand(rows, 1, 1), ConditionSpec("label", 1000)
        model = DecoupledTransformer((16, 16), x.shape[1:], Flow(), condition, RepaConfig(), widths, (28, 2), heads)
        left, right = torch.randn(2, *[4 * MATMUL_SIDE // scale] * 2, dtype=torch.bfloat16)
    batch, optimizer = NoisyBatch(x, Condition(labels >= 0, labels), noise, t), OptimizerConfig(type="gmuon")

    def backward(loss: Callable = model.loss) -> None:
        with torch.autocast(device.type, torch.bfloat16):
            loss(batch)[0].backward()

    with FlopCounterMode(display=False) as counter:
        backward()
    limit = counter.get_total_flops() / (2 * len(left) ** 3) * timed(lambda: left @ right, 3)
    eager, fast = timed(backward, 3), functools.partial(backward, compiled(model, model.loss))
    show("The transformer's first pass, which compiles", timed(fast, 1), "An eager pass", eager)
    show(f"Forward and backward, {rows} rows", seconds := timed(fast, 5), "Its FLOPs at the matmul rate", limit)
    step = GMuon(list(model.parameters()), optimizer, optimizer.lr, bf16=True).step
    show("A step of `gmuon`", timed(lambda: (fast(), step()), 3) - seconds, "Four such passes", 4 * seconds)


def main() -> None:
    parts = {each.__name__: each for each in (commands, smoke, runs, language, training, transformer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--runs", nargs="+", type=Path, default=[])
    parser.add_argument("--recipes", nargs="+")
    parser.add_argument("--heads", type=int, default=20, help="of the transformer's trunk")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    print("| Work | Time | Beside | Its time | Ratio |\n|---|---|---|---|---|")
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), args)


if __name__ == "__main__":
    main()
