// The page for a world model. Each method that is named as a reply's type takes that reply.
//
// The page keeps the clock and asks for each step. A change of keys takes the next step at once, and the following one
// comes that much later, so a key is answered without waiting for a tick and the mean rate stays the game's.

import { Choices, Sliders } from "./controls.js";
import { $, element, number, slide } from "./dom.js";
import { Library } from "./library.js";
import { show } from "./screen.js";

const MOST_AHEAD = 3; // steps: those without a reply, which hide a slow line, and those taken early

export class World {
  playing = false;
  due = 0;

  constructor(link, hello) {
    Object.assign(this, { link, rate: hello.rate, hasAgent: hello.agent });
    const Kind = hello.controls.choices ? Choices : Sliders;
    this.controls = new Kind(hello.controls, hello.agent, (pressed) => this.steer(pressed));
    this.library = hello.episodes && new Library(link, hello.episodes, (place) => this.restart(place, "recording"));
    this.drivers = [...$("drivers").children];
    this.drivers[1].hidden = $("valued").hidden = !hello.agent;
    this.drive("you");
    $("figures").hidden = !hello.rewarded;
    $("alongside").parentElement.hidden = !hello.real;
    $("denoising").parentElement.hidden = hello.denoising === null;
    slide($("denoising"), hello.denoising ?? 1);
    this.listen();
  }

  listen() {
    for (const button of this.drivers) button.onclick = () => this.drive(button.dataset.driver, true);
    $("play").onclick = () => (this.now.ended ? this.restart() : this.run(!this.playing));
    $("back").onclick = () => this.seek(this.now.step - 1);
    $("forward").onclick = () => this.stepOnce();
    $("scrub").oninput = () => this.seek($("scrub").valueAsNumber);
    $("restart").onclick = $("alongside").onchange = () => this.restart();
    $("clip").onclick = () => this.link.send({ type: "clip" });
    $("denoising").onchange = () => this.link.send({ type: "denoising", steps: $("denoising").valueAsNumber });
    const commands = [
      ["KeyP", "P", "Play or pause", $("play").onclick],
      ["Comma", ",", "One step back", $("back").onclick],
      ["Period", ".", "One step on; a new action branches", $("forward").onclick],
      ["KeyR", "R", "Restart", $("restart").onclick],
    ];
    const handOver = () => this.drive(this.driver === "agent" ? "you" : "agent", true);
    if (this.hasAgent) commands.push(["KeyG", "G", "Hand over to the agent, or take back", handOver]);
    for (const [keys, meaning] of [...this.controls.bindings, ...commands.map(([, key, text]) => [[key], text])]) {
      $("keys").append(element("dt", {}, ...keys.map((key) => element("kbd", {}, key))), element("dd", {}, meaning));
    }
    // A control that the mouse has used gives the keyboard back. One that is reached with Tab keeps its keys.
    addEventListener("click", (event) => event.detail && !event.target.closest("select") && document.activeElement.blur());
    $("speed").onchange = () => $("speed").blur();
    addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || !this.now) return;
      const own = document.activeElement !== document.body && /^(Space|Arrow)/.test(event.code);
      const command = commands.find(([code]) => code === event.code);
      if (command && !(event.repeat && command[0].startsWith("Key"))) command[3]();
      else if (!own && this.controls.key(event.code, true)) event.preventDefault();
    });
    addEventListener("keyup", (event) => this.controls.key(event.code, false));
    addEventListener("blur", () => this.controls.release());
    document.addEventListener("visibilitychange", () => document.hidden && this.run(false));
  }

  get period() {
    return 1000 / (this.rate * $("speed").value);
  }

  run(playing) {
    this.playing = playing;
    this.due = performance.now();
    $("play").textContent = playing ? "Pause" : "Play";
    this.tick();
  }

  tick(early = false) {
    clearTimeout(this.timer);
    if (!this.playing) return;
    const now = performance.now();
    const allowed = this.due - now <= (early ? MOST_AHEAD * this.period : 1);
    if (allowed && this.link.waiting < MOST_AHEAD) {
      this.step();
      this.due = Math.max(this.due, now - this.period) + this.period;
    }
    this.timer = setTimeout(() => this.tick(), Math.max(this.due - now, 4));
  }

  step() {
    this.link.send({ type: "step", driver: this.driver, action: this.controls.action });
  }

  stepOnce() {
    this.run(false);
    if (this.link.waiting < MOST_AHEAD) this.step();
  }

  steer(pressed) {
    if (pressed) this.drive("you");
    if (this.driver === "you") this.tick(true);
  }

  drive(driver, starts = false) {
    this.driver = driver;
    for (const button of this.drivers) button.ariaPressed = button.dataset.driver === driver;
    if (starts && driver !== "you" && !this.playing) this.run(true);
  }

  seek(step) {
    this.run(false);
    this.link.sendNewest({ type: "seek", step });
  }

  restart(place, driver) {
    this.link.send({ type: "restart", ...(place ?? { real: $("alongside").checked || null }) });
    if (!driver) return;
    this.run(false);
    this.drive(driver);
    $("stage").scrollIntoView({ behavior: "smooth", block: "nearest" });
  }

  hello(hello) {
    if (hello.denoising !== null) slide($("denoising"), hello.denoising);
    if (this.library && this.library.chosen === undefined) this.library.turnTo(0);
  }

  view(view) {
    this.now = view;
    if (this.driver === "recording" && !view.recorded && !this.link.waiting) {
      this.run(false);
      this.drive("you");
    }
    if (view.ended && !this.link.waiting) this.run(false);
    show($("model").lastChild, view.model);
    $("model").querySelector("span").textContent = view.ended ? "the episode has ended" : "";
    $("real").hidden = !view.real;
    if (view.real) {
      show($("real").lastChild, view.real);
      $("real").querySelector("b").textContent = view.alongside ? "Real" : "Recording";
      const score = view.alongside || view.real.score ? `return ${number(view.real.score)}` : "";
      $("real").querySelector("span").textContent = score + (view.real.ended ? ", ended" : "");
    }
    if (!this.link.waiting) $("alongside").checked = view.alongside;
    this.drivers[2].hidden = !view.recorded;
    $("drivers").hidden = !view.recorded && !this.hasAgent;
    $("reward").textContent = number(view.reward);
    $("score").textContent = number(view.model.score);
    $("value").textContent = number(view.value ?? 0);
    this.controls.show(view, this.driver !== "you");
    this.showTimeline(view);
    Object.assign($("stage").dataset, { step: view.step, action: view.action });
  }

  showTimeline({ step, range, branch, branches }) {
    Object.assign($("scrub"), { min: range[0], max: range[1] });
    if (!$("scrub").matches(":active")) $("scrub").value = step;
    $("step").value = `step ${step}`;
    $("back").disabled = step === range[0];
    $("branches").hidden = branches.length < 2;
    const numbers = String(branches.map(([each]) => each));
    if ($("branches").dataset.numbers !== numbers) {
      $("branches").dataset.numbers = numbers;
      const open = (each) => () => (this.run(false), this.link.send({ type: "branch", branch: each }));
      $("branches").replaceChildren(...branches.map(([each]) => element("button", { onclick: open(each) })));
    }
    branches.forEach(([each, last], index) => {
      const label = { textContent: `Branch ${each} · ${last} steps`, ariaPressed: each === branch };
      Object.assign($("branches").children[index], label);
    });
  }

  episodes(reply) {
    this.library.list(reply);
  }

  preview(reply) {
    show($("preview").firstChild, reply);
  }

  clip({ content }) {
    const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
    const href = URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
    element("a", { href, download: "dreamloom-clip.mp4" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }

  error() {
    this.run(false);
    $("alongside").checked = Boolean(this.now?.alongside);
  }
}
