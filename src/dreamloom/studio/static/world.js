// The page for a world model. Each method that is named as a reply's type takes that reply.
//
// The server holds the game, and the page keeps the clock. A change of keys takes the next step at once, and the following
// one comes that much later, so a key is answered without waiting for a tick and the mean rate stays the game's.

import { Branches } from "./branches.js";
import { Charts } from "./charts.js";
import { Choices, Sliders } from "./controls.js";
import { $, clearError, count, element, notify, number, press, slide, write } from "./dom.js";
import { Keyboard } from "./keyboard.js";
import { Library } from "./library.js";
import { show } from "./screen.js";

const MAX_AHEAD = 3; // steps: those without a reply, which hide a slow line, and those taken early
const CLIP_NAME = "dreamloom-clip.mp4";

export class World {
  playing = false;
  due = 0; // the time of the next step
  speed = 1;
  takesOver = false; // whether the player has chosen an action that is not sent yet
  acted = -1; // the number of the message with which the player last took over
  began = -1; // the number of the message that began the newest game

  constructor(link, hello) {
    Object.assign(this, { link, about: hello });
    const Kind = hello.controls.choices ? Choices : Sliders;
    this.controls = new Kind(hello.controls, hello.agent, {
      steered: () => this.steer(),
      touched: () => this.playing && this.steer(),
      adjusted: () => this.now?.driver === "you" && this.now.mode === "live" && this.tick(true),
      rebound: () => this.keyboard.list(),
    });
    this.charts = new Charts(link, hello);
    this.branches = new Branches((message) => this.pauseAndSend(message), () => this.run(false));
    this.library = new Library(link, hello, (place) => this.begin(place));
    $("commands").hidden = false;
    $("alongside").hidden = $("demonstration").hidden = !hello.real;
    $("browse").hidden = !hello.episodes;
    $("new").textContent = hello.real ? "New game in the model" : "New game";
    $("denoising").parentElement.hidden = hello.denoising === null;
    $("spread").hidden = hello.spread === null;
    $("curves").hidden = !hello.curves.length;
    this.listenToButtons();
    this.listenToKeys();
    this.setSpeed(1);
  }

  listenToButtons() {
    const send = (message) => this.link.send(message);
    for (const button of $("drivers").children) button.onclick = () => this.handTo(button.dataset.driver);
    for (const button of $("speeds").children) button.onclick = () => this.setSpeed(Number(button.dataset.speed));
    $("play").onclick = () => this.playOrPause();
    $("back").onclick = () => this.pauseAndSend({ type: "back" });
    $("forward").onclick = () => this.pauseAndSend({ type: "advance", action: this.controls.nextAction() });
    $("scrub").oninput = () => {
      this.run(false);
      this.link.sendNewest({ type: "seek", step: $("scrub").valueAsNumber });
    };
    $("new").onclick = () => this.begin({});
    $("alongside").onclick = () => this.begin({ real: true });
    $("browse").onclick = () => {
      this.run(false);
      this.library.open();
    };
    for (const type of ["clip", "demonstration"]) $(type).onclick = () => this.save(type);
    $("spread").onchange = () => send({ type: "spread", on: $("spread").checked });
    $("denoising").onchange = () => send({ type: "denoising", steps: $("denoising").valueAsNumber });
    document.addEventListener("visibilitychange", () => document.hidden && this.run(false));
    // An error stays until the player does something else.
    const dismiss = (event) => event.repeat || $("notice").contains(event.target) || clearError();
    for (const type of ["pointerdown", "keydown"]) document.addEventListener(type, dismiss, true);
  }

  listenToKeys() {
    const commands = [
      { code: "KeyP", label: "P", meaning: "play, pause", run: $("play").onclick },
      { code: "KeyR", label: "R", meaning: "start again", run: () => this.beginAgain() },
      { code: "Comma", label: ",", meaning: "step back", run: $("back").onclick, repeats: true },
      { code: "Period", label: ".", meaning: "step forward", run: $("forward").onclick, repeats: true },
    ];
    const toggle = () => this.handTo(this.now?.driver === "agent" ? "you" : "agent");
    if (this.about.agent) commands.push({ code: "KeyG", label: "G", meaning: "agent on, off", run: toggle });
    this.keyboard = new Keyboard(this.controls, commands, {
      repeated: () => this.playing || this.steer(),
      busy: () => this.link.waiting > 0,
    });
  }

  // The clock

  get period() {
    return 1000 / (this.about.rate * this.speed);
  }

  get atEnd() {
    return this.now?.mode.endsWith("ended");
  }

  setSpeed(speed) {
    this.speed = speed;
    for (const button of $("speeds").children) press(button, Number(button.dataset.speed) === speed);
  }

  run(playing) {
    this.playing = playing && this.link.ready;
    this.due = performance.now();
    if (!playing) this.takesOver = false;
    this.tick();
    if (this.now) this.showMode();
  }

  tick(early = false) {
    clearTimeout(this.timer);
    if (!this.playing) return;
    const now = performance.now();
    const allowed = this.due - now <= (early ? MAX_AHEAD * this.period : 1);
    if (allowed && this.link.waiting < (this.atEnd ? 1 : MAX_AHEAD)) {
      this.step();
      this.due = Math.max(this.due, now - this.period) + this.period;
    }
    this.timer = setTimeout(() => this.tick(), Math.max(this.due - now, 4));
  }

  step() {
    const message = this.takesOver ? { type: "act", driver: "you" } : { type: "advance" };
    this.link.send({ ...message, action: this.controls.nextAction() });
    if (this.takesOver) this.acted = this.link.sent;
    this.takesOver = false;
  }

  // What the player does

  playOrPause() {
    if (this.playing) return this.run(false);
    if (this.now?.mode === "ended") this.beginAgain();
    if (this.now?.mode === "recording ended") this.link.send({ type: "seek", step: 0 });
    this.run(true);
  }

  pauseAndSend(message) {
    this.run(false);
    this.link.send(message);
  }

  steer() {
    this.takesOver = true;
    if (this.playing) this.tick(true);
    else this.step();
  }

  handTo(driver) {
    this.takesOver = false;
    if (driver === "agent") this.link.send({ type: "act", driver });
    else this.link.send({ type: "drive", driver });
    if (driver !== "you" && !this.playing) this.run(true);
  }

  begin(start) {
    this.pauseAndSend({ type: "begin", ...start });
    this.began = this.link.sent;
  }

  beginAgain() {
    this.begin(this.now?.start);
  }

  save(type) {
    this.run(false);
    if (type === "demonstration" && !this.now.start.real) {
      return notify("A demonstration is play in the real environment. Press 'Compare with real', play, and then save.");
    }
    notify(type === "clip" ? "Making the clip…" : "Saving…", "busy");
    $(type).disabled = true;
    this.link.send({ type });
  }

  // Replies

  hello(hello) {
    if (hello.denoising !== null) slide($("denoising"), hello.denoising);
    $("spread").checked = hello.spread;
    $("demonstration").title = hello.saves
      ? "Add this branch's play in the real environment to an episode store"
      : "Needs 'dreamloom play --demonstrations DIR', as the run's own folder takes none";
    $("demonstration").classList.toggle("unavailable", !hello.saves);
    this.charts.clear();
    this.greeted = true;
  }

  view(view) {
    const before = this.now;
    this.now = view;
    // `last` is the branch's last step, and `length` the last that it can reach along its recording.
    const [, last, kind] = view.branches.find(([number]) => number === view.branch);
    Object.assign(view, { last, length: kind === "recording" ? view.recording.steps - view.start.frame : last });
    this.showScreens(view);
    Object.assign($("stage").dataset, { step: view.step, action: view.action });
    this.showControls(view, before);
    this.branches.show(view);
    const [you, agent, recording] = $("drivers").children;
    agent.hidden = !this.about.agent;
    recording.hidden = !view.recording;
    for (const button of [you, agent, recording]) press(button, button.dataset.driver === view.driver);
    // While replies are outstanding, a later message may already have left the ending.
    if (view.full || (this.atEnd && !this.link.waiting)) this.run(false);
    this.showMode();
    this.charts.show(view, this.playing);
    if (view.full) this.branches.askForRoom(view);
    if (this.greeted) this.welcome(view);
  }

  // After connecting. A task without cameras starts beside the real environment, which has the only picture.
  // A run of recordings starts on one, whose first action gives the sliders their positions.
  welcome(view) {
    this.greeted = false;
    if (this.link.resumed && view.last) notify(`Your game is as you left it, at step ${view.step}.`);
    if (this.link.resumed) return;
    if (this.about.real && !view.cameras.length) this.begin({ real: true });
    if (!this.about.real && this.about.episodes) this.begin({ episode: 0, frame: 0 });
  }

  history(reply) {
    this.charts.extend(reply);
  }

  episodes(reply) {
    this.library.list(reply);
  }

  preview(reply) {
    this.library.preview(reply);
  }

  clip({ content, steps }) {
    const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
    const href = URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
    element("a", { href, download: CLIP_NAME }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
    $("clip").disabled = false;
    notify(`Downloaded steps ${steps.join(" to ")} as ${CLIP_NAME}.`);
  }

  demonstration({ steps, by_agent, folder, episodes }) {
    const share = by_agent ? ` (${by_agent} played by the agent)` : "";
    $("demonstration").disabled = false;
    notify(`Saved steps ${steps.join(" to ")}${share}. ${folder} now holds ${count(episodes, "episode")}, for dataset.data_dir.`, "long");
  }

  error() {
    this.interrupted();
  }

  interrupted() {
    this.run(false);
    $("clip").disabled = $("demonstration").disabled = false;
  }

  // Drawing

  // Replies to messages from before a takeover must not move the sliders, or they would undo the player's choice.
  showControls(view, before) {
    const fresh = !before || (this.link.answered === this.began && !view.full);
    const ownStep = view.driver === "you" && before?.mode === "live" && view.branch === before.branch && [0, 1].includes(view.step - before.step);
    const outdated = this.takesOver || this.link.answered < this.acted;
    if (fresh) this.controls.reset(view);
    this.controls.show(view, !outdated && (fresh || !ownStep));
  }

  showScreens({ cameras: imagined, point, real, picture, reward, step, alongside, recording }) {
    const cameras = imagined.length;
    const layout = cameras > 1 ? "rows" : cameras ? "columns" : "curves";
    if ($("screens").className !== layout) {
      $("screens").className = layout;
      $(cameras ? "side" : "screens").append($("curves"));
    }
    const { rewarded, clipped } = this.about;
    const total = (name, score) => `${name} ${number(score)} in ${count(step, "step")}`;
    const pictures = cameras ? real?.cameras : picture && [["the real environment", picture]];
    show($("model").lastChild, imagined);
    $("model").hidden = !cameras;
    write($("model").querySelector("span"), rewarded ? `reward ${number(reward)} · ${total(clipped ? "clipped return" : "return", point.score)}` : "");
    $("real").hidden = !pictures;
    write($("curves").querySelector("p .real"), alongside ? "real" : "recording");
    if (!pictures) return;
    show($("real").lastChild, pictures);
    write($("real").querySelector("b"), alongside ? "Real" : "Recording");
    const score = rewarded && total(clipped ? "score" : "return", real.score);
    write($("real").querySelector("span"), [recording?.name, recording?.text, score].filter(Boolean).join(" · "));
  }

  showMode() {
    const { mode } = this.now;
    const idle = { ended: "New game", "recording ended": "Replay" }[mode] ?? "Play";
    write($("play"), this.playing ? "Pause" : idle);
    write($("hint"), this.hint());
    $("hint").classList.toggle("paused", !this.playing);
  }

  hint() {
    const { mode, driver, real, alongside, recording, start } = this.now;
    if (mode === "ended") return `The ${real ? "real" : "imagined"} episode has ended. Rewind it or start a new game: this one is kept.`;
    if (mode === "recording ended") return "The recording ends here. Replay it, or act to go on in the model alone.";
    const left = recording && !real ? " You have left the recording: 'Recording' goes back to it." : "";
    const lost = start.real && !real ? " The real environment did not repeat itself after the rewind, so this is the model alone." : "";
    if (mode === "replay") return `${this.playing ? "Replaying." : "Rewound. Play replays what happened."} An action starts a new branch.${left}${lost}`;
    if (!this.playing && driver === "recording") return "Paused. Press Play to give the model the recorded actions.";
    if (!this.playing) return `Paused. Press Play to run, or choose an action for one step.${left}${lost}`;
    if (driver === "you") return `You are playing.${left}${lost}`;
    if (driver === "agent" && alongside) return "The agent is playing the real game. The model gets only its actions, and so drifts. Any action takes over.";
    return `${driver === "agent" ? "The agent is playing in the model" : "Following the recording"}. Any action takes over.${left}${lost}`;
  }
}
