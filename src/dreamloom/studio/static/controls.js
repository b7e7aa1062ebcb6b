// From held keys, pressed buttons and sliders to an action.

import { $, element, fill, number, track } from "./dom.js";

// By position on the keyboard, so that they are the same in every layout.
const DIRECTIONS = {
  ArrowUp: "up", KeyW: "up", ArrowDown: "down", KeyS: "down",
  ArrowLeft: "left", KeyA: "left", ArrowRight: "right", KeyD: "right", Space: "fire",
};
const SYMBOLS = { up: "↑", down: "↓", left: "←", right: "→", fire: "Space" };

class Controls {
  held = new Set();

  constructor(changed) {
    this.changed = changed;
  }

  get directions() {
    return new Set([...this.held].map((code) => DIRECTIONS[code]));
  }

  // Returns whether the key is one of the game's.
  key(code, down) {
    if (!this.uses(code)) return false;
    if (this.held.has(code) !== down) {
      this.held[down ? "add" : "delete"](code);
      this.update(code, down);
      this.changed(down);
    }
    return true;
  }

  release() {
    for (const code of [...this.held]) this.key(code, false);
  }
}

export class Choices extends Controls {
  chosen = 0;

  constructor({ choices, joystick }, hasAgent, changed) {
    super(changed);
    Object.assign(this, { choices, joystick });
    this.buttons = choices.map(({ name }, index) => {
      const button = element("button", { className: "choice" }, name, hasAgent ? track() : "");
      button.onpointerdown = () => this.choose(index, true);
      button.onkeydown = (event) => event.key === "Enter" && this.choose(index, true);
      // A joystick springs back. Elsewhere no action is known to do nothing, so the last one stays.
      if (joystick) button.onpointerup = button.onpointercancel = button.onkeyup = () => this.choose(0, false);
      if (joystick) button.onpointerleave = (event) => event.buttons && this.choose(0, false);
      return button;
    });
    $("controls").className = "choices";
    $("controls").append(...this.buttons);
    $("advice").textContent = hasAgent ? "Bars show the agent's probabilities." : "";
  }

  get action() {
    return [this.chosen];
  }

  get bindings() {
    if (this.joystick) return [[["←", "↑", "↓", "→"], "Move, or W A S D"], [["Space"], "Fire"]];
    const arrows = this.choices.filter(({ keys }) => keys.length).map(({ keys, name }) => [[SYMBOLS[keys[0]]], name]);
    return [...arrows, [["0", `${Math.min(this.choices.length - 1, 9)}`], "These and between: that action"]];
  }

  uses(code) {
    const digit = !this.joystick && /^Digit\d$/.test(code) && code[5] < this.choices.length;
    return digit || this.choices.some(({ keys }) => keys.includes(DIRECTIONS[code]));
  }

  update(code, down) {
    const held = this.directions;
    const fitting = this.choices.filter(({ keys }) => keys.every((key) => held.has(key)) && (this.joystick || keys.length));
    const best = fitting.reduce((one, other) => (other.keys.length > one.keys.length ? other : one), fitting[0]);
    if (code.startsWith("Digit") && down) this.chosen = Number(code[5]);
    else if (best) this.chosen = this.choices.indexOf(best);
  }

  choose(index, down) {
    this.chosen = index;
    this.changed(down);
  }

  show({ action, chances }) {
    this.buttons.forEach((button, index) => {
      button.classList.toggle("taken", action?.[0] === index);
      if (!chances) return;
      fill(button.lastChild, chances[0][index]);
      button.title = `${Math.round(100 * chances[0][index])}%`;
    });
  }
}

export class Sliders extends Controls {
  static AXES = [["left", "right"], ["down", "up"]];

  constructor({ sliders }, hasAgent, changed) {
    super(changed);
    this.sliders = sliders;
    this.inputs = sliders.map(({ name, ends, whole }, index) => {
      const input = element("input", { type: "range", min: ends[0], max: ends[1], step: whole ? 1 : "any" });
      input.oninput = () => {
        this.set(index, input.valueAsNumber);
        changed(true);
      };
      const outputs = [element("output"), ...(hasAgent ? [element("output")] : [])];
      $("controls").append(element("label", {}, element("span", {}, name), input, ...outputs));
      return input;
    });
    sliders.forEach(({ rest }, index) => this.set(index, rest));
    $("actions").hidden = !sliders.length;
    $("advice").textContent = hasAgent ? "The agent's likeliest action is in blue." : "";
  }

  get action() {
    return this.inputs.map((input) => input.valueAsNumber);
  }

  get bindings() {
    return this.sliders.slice(0, 2).map(({ name }, index) => [Sliders.AXES[index].map((key) => SYMBOLS[key]), name]);
  }

  uses(code) {
    return Sliders.AXES.slice(0, this.sliders.length).flat().includes(DIRECTIONS[code]);
  }

  update(code) {
    const index = Sliders.AXES.findIndex((axis) => axis.includes(DIRECTIONS[code]));
    const [less, more] = Sliders.AXES[index].map((key) => this.directions.has(key));
    this.set(index, less === more ? this.sliders[index].rest : this.sliders[index].ends[Number(more)]);
  }

  set(index, value) {
    this.inputs[index].value = value;
    this.inputs[index].nextSibling.value = this.inUnits(index, value);
  }

  inUnits(index, value) {
    const { ends, shown } = this.sliders[index];
    return number(shown[0] + ((value - ends[0]) / (ends[1] - ends[0] || 1)) * (shown[1] - shown[0]));
  }

  show({ action, advice, chances }, following) {
    this.inputs.forEach((input, index) => {
      if (following && action) this.set(index, action[index]);
      const chance = chances?.[index] ? ` (${Math.round(100 * Math.max(...chances[index]))}%)` : "";
      if (advice) input.parentElement.lastChild.value = this.inUnits(index, advice[index]) + chance;
    });
  }
}
