"""The page in browsers, and the server behind it."""

import http.client
import json
import os
import re
import secrets
import socket
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import toys
from browsers import VIEWPORT, open_tab
from clips import bar, train_recordings, write_json, write_video
from helpers import CPU, SMALL_CONTROL, train_control, train_tiny
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from pictures import train_images, write, write_text_encoder
from PIL import ImageDraw
from playwright.sync_api import expect
from serving import HOSTILE, chromium, client, serving, session
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed, InvalidStatus

import dreamloom
from dreamloom import UserError
from dreamloom.agents.context import RunContext
from dreamloom.cli.main import app
from dreamloom.config.resolve import resolve
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.layout import entry_names
from dreamloom.envs.real import make_real_env
from dreamloom.studio import game
from dreamloom.studio.access import Access
from dreamloom.studio.controls import group_sliders
from dreamloom.studio.demonstrations import Demonstrations
from dreamloom.studio.messages import image_at
from dreamloom.studio.real_env import RewindableEnv
from dreamloom.studio.serve import serve
from dreamloom.studio.steps import Snapshot

QUICK_CONTROL = {"agent.world_model_updates": 1, "agent.policy_updates": 1, "eval.episodes": 1}
ONLINE = ("env.", "agent.round_steps", "agent.warmup_steps", "eval.heldout_steps")
PAINTED = "(it) => it.getContext('2d').getImageData(0, 0, it.width, it.height).data.filter(Boolean).length"
TOKEN = "a secret of+16 letters"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def dot(tmp_path_factory):
    """Action 1 moves the dot left, and 2 right."""
    settings = {
        "env.steps": 600,
        "agent.warmup_steps": 600,
        "agent.autoencoder_updates": 150,
        "training.batch_size": 16,
    }
    settings |= {"agent.world_model_updates": 100, "stage_1.params.sprites": 1, "stage_2.params.context": 1}
    run = train_tiny(tmp_path_factory.mktemp("dot"), settings)
    run.world_model.outcome.network[1].bias[0] -= 50  # So that no episode ends by chance.
    return run


@pytest.fixture(scope="module")
def address(dot):
    with serving(dot) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(params=["chromium", "firefox", "webkit"])
def tab(request, browser, tmp_path):
    with open_tab(request.param, browser, tmp_path) as tab:
        yield tab


@pytest.fixture(scope="module")
def slider(tmp_path_factory):
    return train_control(
        tmp_path_factory.mktemp("slider"), QUICK_CONTROL | {"env.steps": 100, "stage_2.params.ensemble": 2}
    )


@pytest.fixture
def robot(tiny, tmp_path):
    """Three cameras, and DROID's four action columns at three times their rate."""
    widths = {"cartesian_position": 6, "joint_position": 7, "gripper_position": 1, "joint_velocity": 7}
    random = np.random.default_rng(0)
    for number in range(2):
        folder = tmp_path / "data" / f"run{number}"
        for camera in ("left", "right", "wrist"):
            write_video(folder / f"{camera}.mp4", [bar(place, (16, 28)) for place in random.random(4)])
        actions = {f"action.{name}": random.random((12, width)).tolist() for name, width in widths.items()}
        write_json(folder / "actions.json", actions)
        write(folder / "instruction.txt", HOSTILE.encode())
    encoder = tiny["stage_1.params.encoder_name"]
    return train_recordings(tmp_path / "run", tmp_path / "data", encoder, {"conditioning.type": "none"})


def predicting(monkeypatch, run, **fields):
    """Replace fields of every prediction."""
    imagine = run.simulator.imagine

    def changed(state, action):
        prediction, state = imagine(state, action)
        return prediction._replace(**fields), state

    monkeypatch.setattr(run.simulator, "imagine", changed)


def dot_place(source):
    picture = np.asarray(image_at(source), float)
    weights = (picture[6:10].mean((0, 2)) - picture[6:10].mean((0, 2)).min()) ** 2
    return weights @ np.arange(16) / weights.sum()


def middle_frame(dot):
    """A stored frame with the dot well away from both ends."""
    store = dot.simulator.replay.store
    for number in range(len(store)):
        if len(frames := np.flatnonzero(store.episode(number)["observation/observation"][:-1, 7, 8, 0])):
            return {"episode": number, "frame": int(frames[0])}


def open_page(browser, address, before=lambda page: None):
    page, problems = browser.new_page(viewport=VIEWPORT), []
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda request: request.url.startswith((f"http://{address}/", "data:")) or problems.append(request)
    )
    before(page)
    page.goto(f"http://{address}/")
    expect(page.locator("#status")).to_have_text("connected")
    return page, problems


def press(page, key, step):
    page.keyboard.press(key)
    expect(page.locator("#step")).to_have_text(f"step {step}")
    return page.locator("#model img").first.get_attribute("src")


@pytest.mark.slow
class TestPage:
    def test_keys_steer_rewind_and_branch_in_two_tabs_and_across_a_dropped_socket(self, browser, address, dot):
        sockets, place = [], middle_frame(dot)
        page, problems = open_page(
            browser,
            address,
            lambda page: page.route_web_socket("**/socket*", lambda ws: sockets.append((ws, ws.connect_to_server()))),
        )
        other, _ = open_page(browser, address)
        untouched = other.locator("#model img").get_attribute("src")
        page.click("#browse")
        page.locator("#episodes button").nth(place["episode"]).click()
        page.locator("#frame").fill(str(place["frame"]))
        page.click("#start")
        expect(page.locator("#real b")).to_have_text("Recording")
        start = page.locator("#model img").get_attribute("src")
        right = press(page, "2", 1)
        expect(page.locator("#hint")).to_contain_text("You have left the recording")
        assert press(page, ",", 0) == start and press(page, ".", 1) == right and press(page, ",", 0) == start
        left = press(page, "ArrowDown", 1)  # With three actions, it is the middle one.
        assert dot_place(left) < dot_place(start) - 1 and dot_place(right) > dot_place(start) + 1
        expect(page.locator("#branches button")).to_have_text(
            ["Branch 1 · Recording · 0 steps", "Branch 2 · Model · 1 step", "Branch 3 · Model · 1 step"]
        )
        page.get_by_text("Branch 2").click()
        expect(page.locator("#model img")).to_have_attribute("src", right)

        for end in sockets[0]:
            end.close()
        expect(page.locator("#notice")).to_contain_text("as you left it")
        assert len(sockets) == 2 and press(page, ",", 0) == start
        expect(other.locator("#step")).to_have_text("step 0")
        assert other.locator("#model img").get_attribute("src") == untouched
        press(other, ".", 1)
        other.close()
        expect(page.locator("#step")).to_have_text("step 0")

        page.keyboard.press("2")
        page.keyboard.press("p")
        page.wait_for_function("() => document.getElementById('stage').dataset.step >= 3")
        with page.expect_download() as download:
            page.click("#clip")
        frames = len(list(av.open(download.value.path()).decode()))
        expect(page.locator("#notice")).to_contain_text(f"Downloaded steps 0 to {frames - 1} ")
        assert frames >= 4 and not problems
        page.close()

    def test_in_each_browser_keys_and_clicks_act_and_a_reload_keeps_the_game(self, tab, address):
        def reaches(step):
            tab.wait(f"document.getElementById('step').textContent === 'step {step}'")
            return tab.read("document.querySelector('#model img').src")

        tab.open(f"http://{address}/")
        reaches(0)
        assert "Press Play" in tab.read("document.getElementById('hint').textContent")
        listed = tab.read("[...document.querySelectorAll('kbd')].map((key) => key.textContent).join(' ')")
        assert listed == "← ↓ → P R , . G"
        tab.click(".choice:nth-child(3)")
        first = reaches(1)
        tab.read("document.getElementById('scrub').focus()")
        tab.press(*["ArrowRight"] * 7, "ArrowDown")
        last = reaches(9)
        tab.press(*"," * 8)
        assert reaches(1) == first
        tab.open(f"http://{address}/")
        assert reaches(1) == first
        tab.click("#forward")
        tab.press(*"." * 7)
        assert reaches(9) == last
        assert tab.read("[document.getElementById('branches').children.length, scrollY]") == [1, 0]
        tracks = "[...document.querySelectorAll('#tracks > :not([hidden]) canvas')]"
        tab.wait(f"{tracks}.map({PAINTED}).every((count) => count > 300)")

    def test_an_ending_and_a_full_history_delete_nothing_unasked(self, browser, dot, monkeypatch):
        monkeypatch.setattr(game, "MAX_BRANCHES", 2)
        with serving(dot) as address:
            page, problems = open_page(browser, address)
            page.click("#alongside")
            page.keyboard.press("ArrowRight")
            page.get_by_role("button", name="2×").click()
            page.keyboard.press("p")
            expect(page.locator("#hint")).to_contain_text("The real episode has ended")
            page.get_by_role("button", name="New game", exact=True).click()
            expect(page.locator("#branches button")).to_have_count(2)
            expect(page.locator("#play")).to_have_text("New game")
            for choice, branches in (("Keep everything", ["1", "2"]), ("Delete the other", ["2", "3"])):
                page.click("#new")
                page.get_by_role("button", name=choice).click()
                expect(page.locator("#branches button")).to_contain_text([f"Branch {each}" for each in branches])
        expect(page.locator("#offline")).to_contain_text("The server is not answering")
        assert not problems
        page.close()

    def test_a_whole_game_is_kept_and_saved_though_its_states_exceed_the_memory(self, browser, slider, monkeypatch):
        monkeypatch.setattr(Snapshot, "size", 2**30)
        monkeypatch.setattr(game, "MIN_SNAPSHOTS", 4)
        with serving(slider) as address:
            page, problems = open_page(browser, address)
            expect(page.locator(".plot .real")).to_have_text(re.compile(r"\d"))
            page.get_by_role("button", name="2×").click()
            page.keyboard.press("p")
            expect(page.locator("#hint")).to_contain_text("The real episode has ended")
            page.click("#demonstration")
            expect(page.locator("#notice")).to_contain_text("Saved steps 0 to 15.")
            page.locator("#scrub").fill("3")
            page.keyboard.press("ArrowRight")
            page.click("#new")
            expect(page.locator("#branches button")).to_have_text(
                ["Branch 1 · With real · 15 steps", "Branch 2 · With real · 4 steps", "Branch 3 · Model · 0 steps"]
            )
            page.keyboard.press("p")
            page.click("#delete")
            page.keyboard.press("Space")
            expect(page.locator("#play")).to_have_text("Play")
            assert page.locator("#question").is_visible() and not problems
            page.close()

    def test_a_dragged_slider_takes_over_at_once_and_a_new_game_resets_it(self, browser, robot):
        with serving(robot) as address:
            held = []  # While it has an entry, the page's messages wait here, as on a slow line.

            def connect(socket):
                server = socket.connect_to_server()
                socket.on_message(lambda text: held.append(lambda: server.send(text)) if held else server.send(text))

            page, problems = open_page(browser, address, lambda page: page.route_web_socket("**/socket*", connect))
            expect(page.locator("#last")).to_have_text("of 3")
            slider = page.locator("#controls input").first
            box = slider.bounding_box()
            page.get_by_role("button", name="¼").click()
            held.append(lambda: None)
            page.keyboard.press("p")
            page.mouse.move(box["x"] + 1, box["y"] + box["height"] / 2)
            page.mouse.down()
            while len(held) < 3:  # the recording's step and the takeover
                page.wait_for_timeout(10)
            while held:
                held.pop(0)()
            expect(page.locator("#stage")).to_have_attribute("data-action", re.compile("^-1,"))
            expect(page.locator("#branches button").first).to_have_text("Branch 1 · Recording · 1 step")
            page.mouse.up()
            assert slider.input_value() == "-1"

            page.click("#new")
            expect(page.locator("#step")).to_have_text("step 0")
            store, shown = robot.simulator.replay.store, float(slider.input_value())
            assert any(shown == pytest.approx(store.episode(n)["action"][1, 12], abs=1e-5) for n in range(len(store)))
            press(page, ".", 1)
            assert float(page.get_attribute("#stage", "data-action").split(",")[0]) == pytest.approx(shown)
            assert not problems
            page.close()

    def test_the_agent_plays_the_real_game_from_real_observations(self, browser, slider, monkeypatch, tmp_path):
        monkeypatch.setattr(slider.config.eval, "deterministic", True)
        with serving(slider, demonstrations=tmp_path) as address:
            page, problems = open_page(browser, address)
            expect(page.locator(".plot .real")).to_have_text(re.compile(r"\d"))
            page.keyboard.press("g")
            expect(page.locator("#hint")).to_contain_text("The agent is playing the real game")
            expect(page.locator("#hint")).to_contain_text("The real episode has ended")
            expect(page.locator(".lane", has_text="Drift").locator(".model")).to_have_text(re.compile("[1-9]"))
            page.click("#demonstration")
            expect(page.locator("#notice")).to_contain_text("15 played by the agent")
            assert not problems
            page.close()
        episode, policy = EpisodeStore(tmp_path).episode(0), slider.make_policy()
        actions = [policy(each)[0] for each in episode["observation/observation"][:-1]]
        assert 10 + 2 * episode["action"][1:, 0] == pytest.approx(actions, abs=1e-5)

    def test_a_vector_task_has_curves_and_its_sliders_stay_the_players(self, browser, slider):
        with serving(slider) as address:
            page, problems = open_page(browser, address)
            expect(page.locator(".plot span")).to_have_text("observation")
            expect(page.locator(".plot .real")).to_have_text(re.compile(r"\d"))
            page.keyboard.press("g")
            expect(page.locator("#hint")).to_contain_text("The real episode has ended")
            assert page.locator("#controls input").input_value() == "-1"
            page.locator("#scrub").fill("3")
            page.locator("#controls input").fill("0.5")
            expect(page.locator("#stage")).to_have_attribute("data-action", "0.5")
            page.click("#demonstration")
            expect(page.locator("#notice")).to_contain_text("Saved steps 0 to 4 (3 played by the agent)")
            page.reload()
            expect(page.locator("#step")).to_have_text("step 4")
            expect(page.locator("#controls output")).to_have_text("8")
            assert not problems
            page.close()

    def test_three_cameras_and_63_actions_fit_a_laptop_and_texts_stay_text(self, browser, robot):
        with serving(robot) as address:
            page, problems = open_page(browser, address)
            expect(page.locator("#real img")).to_have_count(3)
            page.click("#browse")
            expect(page.locator("#instruction")).to_have_text(HOSTILE)
            page.get_by_role("button", name="Held out", exact=True).click()
            expect(page.locator("#episodes button")).to_contain_text(["(held out)"])
            page.keyboard.press("Escape")
            groups = ["cartesian position", "joint position", "joint velocity", "gripper position"]
            assert page.locator("#groups button").all_inner_texts() == groups
            assert page.locator("#controls span:visible").all_inner_texts() == ["x", "y", "z", "roll", "pitch", "yaw"]
            for part in page.locator("#screens img, #play, #scrub, #controls input:visible, #keys").all():
                expect(part).to_be_in_viewport(ratio=0.99)
            assert page.locator("#model img").first.bounding_box()["height"] > 150

            recorded = robot.simulator.replay.store.episode(0)["action"][1]
            page.locator("#controls input").nth(1).fill("-0.5")
            expect(page.locator("#step")).to_have_text("step 1")
            action = json.loads(f"[{page.locator('#stage').get_attribute('data-action')}]")
            assert action[1:18:6] == [-0.5] * 3 and action[0:18:6] == pytest.approx([recorded[12]] * 3, abs=1e-5)
            page.get_by_role("button", name="Recording", exact=True).click()
            expect(page.locator("#hint")).to_contain_text("The recording ends here")
            assert page.inner_text("#step") == "step 3" and HOSTILE in page.inner_text("#real")
            assert not page.evaluate("window.hacked") and not problems
            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            page.close()

    def test_a_generator_takes_a_text_and_guidance_and_its_report_keeps_captions_as_text(self, browser, tiny, tmp_path):
        from pictures import write_squares

        data = write_squares(tmp_path / "data", each=2, captions=True)
        for path in data.glob("red*.txt"):
            path.write_text(HOSTILE)
        text = {"dataset.data_dir": data, "conditioning.text_encoder.model_name": write_text_encoder(tmp_path / "text")}
        run = train_images(
            tmp_path / "run", tiny, text | {"gan.loss.disc_weight": 0, "training.scheduler.base_lr": 0.05}
        )
        with serving(run) as address:
            page, problems = open_page(browser, address)
            page.fill("#prompt", HOSTILE + "!")
            page.keyboard.press("Enter")
            expect(page.locator("#caption")).to_have_text(HOSTILE + "!")
            before = page.locator("#pictures img").first.get_attribute("src")
            page.locator("#guidance").fill("9")
            expect(page.locator("#pictures img").first).not_to_have_attribute("src", before)
            page.evaluate("document.getElementById('steps').max = 999")
            page.locator("#steps").fill("999")
            expect(page.locator("#notice")).to_contain_text("'denoising' must be")
            page.locator("#steps").fill("2")
            expect(page.locator("#notice")).to_be_hidden()
            page.reload()
            expect(page.locator("#caption")).to_have_text(HOSTILE + "!")
            assert not page.evaluate("window.hacked") and not problems
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        assert CliRunner().invoke(app, ["report", str(run.path), "--with-data"]).exit_code == 0
        page.goto((run.path / "report.html").as_uri())
        assert HOSTILE in page.inner_text("main") and not page.locator("b", has_text="bold").count()
        assert (
            page.locator("img:not(.chart)").evaluate_all("(all) => all.map((it) => it.naturalWidth > 0)") == [True] * 2
        )
        assert [url[:5] for url in requests if not url.startswith("data:")] == ["file:"]


class TestPlayer:
    def test_the_real_environment_takes_the_same_actions_and_follows_a_rewind(self, address):
        with client(address) as player:
            while (start := dot_place(player.ask("begin", real=True)["real"]["cameras"][0][1])) not in (6.5, 8.5):
                pass
            views = [player.ask("advance", action=[2]) for _ in range(2)]
            player.ask("seek", step=1)
            views.append(player.ask("act", driver="you", action=[1]))
            assert [dot_place(view["real"]["cameras"][0][1]) - start for view in views] == [2, 4, 0]
            assert views[1]["real"]["score"] >= 2 and views[2]["branches"] == [[1, 2, "real"], [2, 2, "real"]]

    def test_the_recording_and_the_agent_can_drive(self, address, dot):
        stored = dot.simulator.replay.store.episode(0)
        with client(address) as player:
            listed = player.ask("episodes", first=0)["episodes"][0]
            assert (listed["steps"], listed["score"]) == (len(stored["reward"]) - 1, stored["reward"].sum())
            player.ask("begin", episode=0, frame=0)
            assert player.ask("act", driver="recording")["action"] == stored["action"][1].tolist()
            player.ask("seek", step=0)
            view = player.ask("act", driver="agent")
            assert (
                view["real"] is None and sum(view["chances"][0]) == pytest.approx(1) and view["action"][0] in (0, 1, 2)
            )

    def test_each_player_has_their_own_denoising_steps(self, slider):
        passes = []
        hook = slider.world_model.head.register_forward_hook(lambda *_: passes.append(1))
        with hook, serving(slider) as address, client(address) as one, client(address) as other:
            assert one.hello["controls"]["sliders"][0]["shown"] == [8, 12]
            one.ask("denoising", steps=5)
            for player, total in ((one, 5), (other, 7), (one, 12)):
                player.ask("seek", step=0)
                assert player.ask("act", driver="you", action=[0.5])["step"] == 1 and len(passes) == total

    def test_a_recording_runs_to_its_end_whatever_the_model_predicts(self, dot, monkeypatch):
        predicting(monkeypatch, dot, termination=torch.ones(1))
        ask, length = session(dot), dot.simulator.replay.store.length(0)
        assert ask("advance", action=[0])["mode"] == "ended"
        ask("begin", episode=0, frame=0)
        views = [ask("advance") for _ in range(length + 1)]
        assert [view["step"] for view in views] == [*range(1, length + 1), length]
        assert views[-1]["mode"] == "recording ended" and views[-1]["point"]["termination"] == 1

    def test_no_ending_is_sampled_if_no_stored_episode_has_one(self, slider, monkeypatch):
        predicting(monkeypatch, slider, termination=torch.ones(1))
        assert session(slider)("advance", action=[0])["mode"] == "live"

    def test_uncertainty_is_the_models_own_or_else_the_spread_of_sampled_pixels(self, dot, slider, monkeypatch):
        predicting(monkeypatch, slider, uncertainty=torch.tensor([0.25]))
        assert session(slider)("advance", action=[0])["point"]["uncertainty"] == 0.25
        frames = torch.zeros(4, 16, 16, 3, dtype=torch.uint8)
        monkeypatch.setattr(
            dot.simulator.agent, "render", lambda state: {"observation": frames[: len(state["latents"])]}
        )
        ask = session(dot)
        assert ask("advance", action=[0])["point"]["uncertainty"] == 0
        frames[3] = 255
        assert ask("advance", action=[0])["point"]["uncertainty"] == pytest.approx(0.5)
        ask("spread", on=False)
        assert ask("advance", action=[0])["point"]["uncertainty"] is None

    def test_the_bars_show_the_probabilities_at_the_acting_temperature(self, dot, monkeypatch):
        chances = []
        for temperature in (1.0, 0.01):
            monkeypatch.setattr(dot.config.eval, "deterministic", False)
            monkeypatch.setattr(dot.config.eval, "temperature", temperature)
            chances.append(torch.tensor(session(dot)("begin", episode=0, frame=0)["chances"][0]))
        assert chances[1].tolist() == pytest.approx((100 * chances[0].log()).softmax(0).tolist(), abs=1e-4)

    def test_a_long_game_keeps_few_snapshots_and_a_rewind_recomputes_few_steps(self, slider, monkeypatch):
        monkeypatch.setattr(game, "MAX_SNAPSHOTS", 24)
        ask, computed = session(slider), []
        points = [ask("advance", action=[(-1) ** step * 0.5])["point"] for step in range(200)]
        stepper, compute = ask.game.stepper, ask.game.stepper.compute
        monkeypatch.setattr(stepper, "compute", lambda *values: computed.append(1) or compute(*values))
        ask("denoising", steps=7)  # A recomputed step has the setting that it was taken with.
        for step in (127, 15, 191):
            computed.clear()
            assert ask.game.snapshot(step).observation["observation"][0].tolist() == points[step - 1]["values"]
            assert 0 < len(computed) <= 16

    def test_a_clip_of_a_vector_task_names_its_bars(self, slider, monkeypatch):
        ask, texts = session(slider), []
        monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda self, place, text, *_, **__: texts.append(text))
        ask("begin", real=True)
        point = ask("advance", action=[0.5])["point"]
        assert ask("clip")["steps"] == [0, 1]
        assert {"observation", f"{point['values'][0]:.3g}", f"{point['real_values'][0]:.3g}"} <= set(texts)

    def test_a_prediction_that_is_not_finite_leaves_the_game_playable(self, dot, monkeypatch):
        predicting(monkeypatch, dot, reward=torch.full((1,), torch.nan))
        ask = session(dot)
        with pytest.raises(UserError, match="no longer finite"):
            ask("advance", action=[0])
        assert ask("seek", step=9)["step"] == 0

    def test_an_environment_that_does_not_repeat_itself_is_left_after_a_rewind(self, slider, monkeypatch):
        ask = session(slider)
        ask("begin", real=True)
        assert all(ask("advance", action=[0.5])["alongside"] for _ in range(2))
        monkeypatch.setattr(toys.Slider, "step", lambda self, action: (self.x + 0.125, 0.0, False, False, {}))
        ask("back")
        view = ask("act", driver="you", action=[0.5])
        assert view["step"] == 2 and view["real"] is None and view["branches"] == [[1, 2, "real"], [2, 2, "model"]]

    def test_an_environment_without_cameras_has_names_and_its_own_picture(self):
        config = resolve({"recipe": "control"}, {"env": {"id": "CartPole-v1"}}, False)
        spec = make_real_env(config, 1).spaces.spec
        assert entry_names(spec, "CartPole-v1")["observation"][2] == "pole angle"
        assert entry_names(spec, "mine:CartPole-v1")["observation"][2] == "observation[2]"
        mirror = RewindableEnv(RunContext(Path(), config, spec, CPU))
        first = mirror.begin(0)
        later = mirror.step(mirror.step(first, torch.tensor([[1]])), torch.tensor([[1]]))
        assert image_at(first.picture).size == (600, 400) and later.picture != first.picture

    def test_a_long_action_without_names_is_split_into_pages(self):
        groups = group_sliders([f"action {index}" for index in range(17)] + ["grip"], 1)
        assert [group["name"] for group in groups] == ["action 0–7", "action 8–15", "action 16–16", "grip"]
        assert [row["indices"] for group in groups for row in group["rows"]] == [[index] for index in range(18)]


class TestDemonstrations:
    def test_saved_play_is_what_happened_and_can_be_trained_on(self, slider, tmp_path):
        ask, folder = session(slider, tmp_path / "saved"), tmp_path / "saved"
        views = [ask("begin", real=True)]
        with pytest.raises(UserError, match="nothing to save"):
            ask("demonstration")
        for steps in (4, 11):  # The second save continues the first one's episode.
            views += [ask("advance", action=[0.5]) for _ in range(steps)]
            assert ask("demonstration")["episodes"] == 1
        with pytest.raises(UserError, match="folder"):
            ask("demonstration", folder=str(tmp_path / "elsewhere"))
        with pytest.raises(UserError, match="already saved"):
            ask("demonstration")
        ask("seek", step=2)
        ask("act", driver="you", action=[-1])
        assert ask("demonstration")["episodes"] == 2 and list(tmp_path.iterdir()) == [folder]

        store = EpisodeStore(folder)
        whole, branch = store.episode(0), store.episode(1)
        assert whole["observation/observation"].tolist() == [view["point"]["real_values"] for view in views]
        assert whole["reward"].sum() == pytest.approx(views[-1]["real"]["score"])
        assert whole["action"][1:, 0].tolist() == [0.5] * 15 and branch["action"][1:, 0].tolist() == [0.5, 0.5, -1]
        assert np.diff(branch["observation/observation"][:, 0]) == pytest.approx([0.25, 0.25, -0.5], abs=1e-5)
        assert (store.end(0), store.end(1)) == ("truncated", None)

        settings = {"dataset.data_dir": folder, "training.epochs": 1, "agent.autoencoder_updates": 1} | QUICK_CONTROL
        small = {key: value for key, value in (SMALL_CONTROL | settings).items() if not key.startswith(ONLINE)}
        run = dreamloom.train("control", small, tmp_path / "run", progress=False)
        assert run.config.env.id == "toys:Slider-v0" and run.simulator.replay.store.transitions in (3, 15, 18)

    def test_a_read_only_run_plays_and_says_how_to_save(self, slider, monkeypatch):
        access = os.access  # Permission bits would not stop root.
        monkeypatch.setattr(os, "access", lambda path, mode, **more: not mode & os.W_OK and access(path, mode, **more))
        before, ask = set(slider.path.rglob("*")), session(slider)
        ask("begin", real=True)
        assert ask("advance", action=[0])["step"] == 1
        with pytest.raises(UserError, match="--demonstrations DIR"):
            ask("demonstration")
        assert set(slider.path.rglob("*")) == before

    def test_a_folder_that_cannot_take_them_is_refused_at_the_start(self, slider, dot, tmp_path):
        folders = {
            EpisodeStore.create(tmp_path, dot.ctx.spec).path: "another environment",
            slider.path / "episodes": "within the run",
            slider.path: "other files.*--demonstrations",
            slider.path / "config.yaml" / "below": "Cannot write",
        }
        for folder, message in folders.items():
            with pytest.raises(UserError, match=message):
                Demonstrations(slider.ctx, folder)


class Timelines(RuleBasedStateMachine):
    """Compares a session with a reference model, in which a branch is a list of the views that its steps first had."""

    MAX_BRANCHES, MAX_STEPS = 4, 24
    STARTS = st.sampled_from([{"real": True}, {}, {"episode": 0, "frame": 0}, {"episode": 1, "frame": 0}])

    def __init__(self, run):
        super().__init__()
        self.ask, self.store = session(run), run.simulator.replay.store
        self.view = self.ask("seek", step=0)
        self.branches, self.branch, self.place, self.last_number = {1: [self.view]}, 1, 0, 1
        self.driver = "you"

    @property
    def steps(self):
        return self.branches[self.branch]

    def recorded(self, view):
        return view["real"] is not None and not view["alongside"]

    def recording_goes_on(self):
        now = self.steps[self.place]
        return self.recorded(now) and now["step"] < self.store.length(now["start"]["episode"])

    def refused(self, new_branch, memory=0):
        """Check that the last message was refused exactly if it met a limit."""
        assert ("full" in self.view) == (memory >= 1 or (new_branch and len(self.branches) >= self.MAX_BRANCHES))
        return "full" in self.view

    def open_branch(self, steps):
        self.branch = self.last_number = self.last_number + 1
        self.branches[self.branch] = steps

    def take_step(self, kind, **message):
        now, used = self.steps[self.place], self.view["memory"]
        self.view = view = self.ask(kind, **message)
        if now["mode"] == "ended" or (self.driver == "recording" and not self.recording_goes_on()):
            return
        forks = self.place < len(self.steps) - 1 or (self.driver != "recording" and self.recording_goes_on())
        if self.refused(forks, used):
            return
        if forks:
            self.open_branch(self.steps[: self.place + 1])
        self.steps.append(view)
        self.place = len(self.steps) - 1
        assert view["step"] == now["step"] + 1 and view["alongside"] == now["alongside"]
        assert self.recorded(view) == (self.driver == "recording")
        if self.driver == "you":
            assert view["action"] == message["action"]
        if self.driver == "recording":
            assert view["action"] == self.store.episode(view["start"]["episode"])["action"][view["step"]].tolist()
        if view["alongside"]:
            before, after = (dot_place(each["real"]["cameras"][0][1]) for each in (now, view))
            assert after == min(before + (0, -2, 2)[view["action"][0]], 14.5)

    @initialize(start=STARTS)
    def begin_first(self, start):
        self.begin(start)

    @rule(start=STARTS)
    def begin(self, start):
        unused = self.steps[-1]["step"] == 0 and not self.recorded(self.steps[0])
        self.view = self.ask("begin", **start)
        if unused:
            self.branches[self.branch] = [self.view]
        elif self.refused(True):
            return
        else:
            self.open_branch([self.view])
        self.place = len(self.steps) - 1
        self.driver = "recording" if "episode" in start else "agent" if self.driver == "agent" else "you"

    @rule(action=st.integers(0, 2), times=st.integers(1, 8))
    def advance(self, action, times):
        for _ in range(times):
            ahead = self.steps[self.place + 1 :]
            if ahead and (self.driver != "recording" or self.recorded(ahead[0])):
                assert self.view["mode"] == "replay"
                self.view, self.place = self.ask("advance", action=[action]), self.place + 1
            else:
                self.take_step("advance", action=[action])

    @rule(action=st.integers(0, 2), driver=st.sampled_from(["you", "agent"]))
    def act(self, action, driver):
        self.driver = driver
        self.take_step("act", driver=driver, action=[action])

    @rule(times=st.integers(1, 3))
    def back(self, times):
        for _ in range(times):
            self.view, self.place = self.ask("back"), max(self.place - 1, 0)

    @rule(actions=st.permutations([0, 1, 2]))
    def try_another_action(self, actions):
        self.act(actions[0], "you")
        self.back(1)
        self.act(actions[1], "you")

    @rule(step=st.integers(-1, 12))
    def seek(self, step):
        self.view = self.ask("seek", step=step)
        self.place = min(range(len(self.steps)), key=lambda place: abs(self.steps[place]["step"] - step))
        if self.driver == "recording" and not self.recorded(self.steps[self.place]):
            self.driver = "you"

    @precondition(lambda self: self.recorded(self.steps[0]))
    @rule()
    def return_to_the_recording(self):
        left = [view for view in self.steps[: self.place + 1] if self.recorded(view)][-1]
        self.view, self.driver = self.ask("drive", driver="recording"), "recording"
        following = [
            number
            for number, steps in self.branches.items()
            if self.recorded(steps[-1]) and any(view is left for view in steps)
        ]
        assert self.view["branch"] in (following or [self.branch])
        self.branch = self.view["branch"]
        self.place = left["step"] - self.steps[0]["step"]

    @precondition(lambda self: len(self.branches) > 1)
    @rule(choice=st.integers(0, 3), deletes=st.booleans())
    def switch_or_delete(self, choice, deletes):
        number = list(self.branches)[choice % len(self.branches)]
        self.view = self.ask("delete" if deletes else "branch", branch=number)
        if deletes:
            del self.branches[number]
        if not deletes or number == self.branch:
            self.branch = max(self.branches) if deletes else number
            self.place = len(self.steps) - 1
            self.driver = self.view["driver"]
            assert self.steps[-1]["step"] == 0 or self.driver == self.steps[-1]["driver"]

    @invariant()
    def shows_what_was_first_seen_at_that_step(self):
        view, expected = self.view, self.steps[self.place]
        assert all(view[key] == expected[key] for key in ("cameras", "real", "action", "point", "chances"))
        assert (view["branch"], view["driver"]) == (self.branch, self.driver)
        lengths = [[number, len(steps) - 1] for number, steps in self.branches.items()]
        assert [each[:2] for each in view["branches"]] == lengths
        assert self.ask("history", first=0)["points"] == [each["point"] for each in self.steps]

    @invariant()
    def stays_within_its_limits(self):
        kept = len({id(view) for steps in self.branches.values() for view in steps})
        assert self.view["memory"] == pytest.approx(kept / self.MAX_STEPS, rel=0.1)
        assert len(self.branches) <= self.MAX_BRANCHES


def test_the_timeline_matches_its_reference_model(dot, monkeypatch):
    limits = {"MAX_BYTES": 1100 * Timelines.MAX_STEPS, "MAX_SNAPSHOTS": 4, "MAX_BRANCHES": Timelines.MAX_BRANCHES}
    for name, value in limits.items():
        monkeypatch.setattr(game, name, value)
    monkeypatch.setattr(secrets, "randbits", lambda bits: int(torch.randint(2**bits, ())))

    def machine():
        torch.manual_seed(0)
        return Timelines(dot)

    run_state_machine_as_test(machine, settings=settings(max_examples=16, stateful_step_count=40))


def get(address, path="/", **headers):
    connection = http.client.HTTPConnection(address, timeout=30)
    connection.request("GET", path, headers=headers)
    return connection.getresponse()


class TestGuards:
    def test_host_and_origin(self, address):
        assert [get(address, Host=host).status for host in (address, "localhost:9000", "[::1]")] == [200] * 3
        for host in ("evil.example", "localhost.evil.example", "evil.example@localhost", "10.0.0.1", "[", ""):
            assert get(address, Host=host).status == 403
        for origin in ("http://evil.example", "null", "http://127.0.0.1:1"):
            with pytest.raises(InvalidStatus, match="403"), client(address, origin=origin):
                pass
        with client(address, origin=f"http://{address}") as player:
            assert player.view["step"] == 0

    def test_only_its_own_files_are_served(self, address):
        assert b"class World" in get(address, "/world.js").read()
        for path in (
            "/../app.py",
            "/..%2Fapp.py",
            "/%2e%2e/app.py",
            "//etc/passwd",
            "/config.yaml",
            "/base.html",
            "/%00",
        ):
            assert get(address, path).status == 404

    def test_malformed_messages_get_an_error_and_an_oversized_one_ends_only_its_connection(self, address):
        bad = ["", "{", "[]", '{"type": 5}', "[" * 5000, b"\xff", '{"type": "x\\ud800"}', '{"type": "seek"}']
        bad += [f'{{"type": "advance", "action": {each}}}' for each in ("[3]", "[NaN]", "[0.5]", "[true]", "[]", "{}")]
        bad += ['{"type": "begin", "episode": -1, "frame": 0}', '{"type": "denoising", "steps": 1e9}']
        bad += ['{"type": "act", "driver": "recording"}', '{"type": "drive"}', '{"type": "delete", "branch": 1}']
        bad += [
            '{"type": "spread", "on": 1}',
            '{"type": "back", "self": 1}',
            '{"type": "close"}',
            '{"type": "history"}',
            '{"type": "demonstration"}',
        ]
        with client(address) as player, client(address) as other:
            for message in bad:
                player.send(message)
                reply = json.loads(player.recv(30))
                assert reply["type"] == "error" and "terminal" not in reply["message"], message
            assert player.ask("advance", action=[2])["step"] == 1
            with pytest.raises(ConnectionClosed, match="1009"):
                player.ask("advance", padding="x" * 20_000)
            assert other.ask("advance", action=[2])["step"] == 1

    def test_players_are_bounded_and_a_token_is_needed(self, dot):
        query = "?token=a%20secret%20of%2B16%20letters"
        with serving(dot, TOKEN, players=1) as address:
            assert [get(address, path).status for path in ("/", "/?token=wrong", "/?token=%C3%A9", "/main.js")] == [
                401
            ] * 4
            cookie = get(address, f"/{query}").headers["set-cookie"]
            assert get(address, "/main.js", Cookie=cookie.partition(";")[0]).status == 200 and "HttpOnly" in cookie
            with pytest.raises(InvalidStatus), client(address):
                pass
            with client(address, query) as first:
                first.ask("advance", action=[2])
                with pytest.raises(ConnectionClosed, match="All 1 places are taken"), client(address, query):
                    pass
                with client(address, f"{query}&seat={first.hello['seat']}") as again:
                    assert again.view["step"] == 1

    @pytest.mark.parametrize("arguments", [("0.0.0.0",), ("::", "short"), ("127.0.0.1", None, ["proxy.example"])])
    def test_beyond_loopback_needs_a_token(self, arguments):
        with pytest.raises(UserError, match="token"):
            Access(*arguments)

    def test_a_busy_port_a_used_folder_and_a_run_without_a_model_are_named(self, dot, tmp_path):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            result = CliRunner().invoke(app, ["play", str(dot.path), "--port", str(taken.getsockname()[1])])
        assert isinstance(result.exception, UserError) and "is in use" in str(result.exception)
        result = CliRunner().invoke(app, ["play", str(dot.path), "--port", "0", "--demonstrations", str(dot.path)])
        assert "Give --demonstrations a new or an empty folder" in str(result.exception)
        with pytest.raises(UserError, match="model-free"):
            serve(lambda: train_tiny(tmp_path, {"agent.model_free": True}), Access(), 0, 1)
