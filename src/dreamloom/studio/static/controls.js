// From held keys, pressed buttons and sliders to an action.
//
// Controls report to a listener: `steered()` when the player chooses an action, `touched()` while a slider is held,
// `adjusted()` when a control is released, and `rebound()` when the keys change their meaning.

import { $, element, number, percent, press, write } from "./dom.js";

// By position on the keyboard, so that they are the same in every layout.
const DIRECTIONS = {
  ArrowUp: "up", KeyW: "up", ArrowDown: "down", KeyS: "down",
  ArrowLeft: "left", KeyA: "left", ArrowRight: "right", KeyD: "right", Space: "fire",
};
const SYMBOLS = { left: "←", up: "↑", down: "↓", right: "→", fire: "Space" };
const AXES = [["left", "right"], ["down", "up"]];
const NUDGE = 0.05; // how far a key moves a position in each step, of a range of 2

class Controls {
  held = new Set();

  constructor(listener) {
    this.listener = listener;
  }

  get directions() {
    return new Set([...this.held].map((code) => DIRECTIONS[code]));
  }

  key(code, down) {
    if (this.held.has(code) === down) return;
    this.held[down ? "add" : "delete"](code);
    this.update(code, down);
    this.listener[down ? "steered" : "adjusted"]();
  }

  release() {
    for (const code of [...this.held]) this.key(code, false);
  }
}

export class Choices extends Controls {
  chosen = 0;

  constructor({ choices, joystick }, hasAgent, listener) {
    super(listener);
    Object.assign(this, { choices, joystick });
    this.buttons = choices.map(({ name }, index) => {
      const bar = hasAgent ? element("span", { className: "track" }, element("span")) : "";
      const button = element("button", { className: "choice" }, name, bar);
      // A joystick springs back. Elsewhere no action is known to do nothing, so the last one stays.
      const release = () => {
        if (!joystick) return;
        this.update("", false);
        listener.adjusted();
      };
      button.onpointerdown = (event) => event.button === 0 && this.choose(index);
      button.onpointerup = button.onpointercancel = release;
      button.onpointerleave = (event) => event.buttons && release();
      button.onclick = (event) => {
        if (event.detail || event.pointerType) return; // A pointer has acted already, when it went down.
        this.choose(index);
        release();
      };
      return button;
    });
    $("controls").className = "choices";
    $("controls").append(...this.buttons);
    $("advice").textContent = `Orange: last action.${hasAgent ? " Bars: agent's probabilities." : ""}`;
  }

  get bindings() {
    if (this.joystick) {
      const used = Object.keys(SYMBOLS).filter((key) => this.choices.some(({ keys }) => keys.includes(key)));
      const moves = used.filter((key) => key !== "fire").map((key) => SYMBOLS[key]);
      return [...(moves.length ? [[moves, "move"]] : []), ...(used.includes("fire") ? [[["Space"], "fire"]] : [])];
    }
    const arrows = this.choices.filter(({ keys }) => keys.length).map(({ keys, name }) => [[SYMBOLS[keys[0]]], name]);
    const digits = this.choices.length > 1 ? `0–${Math.min(this.choices.length - 1, 9)}` : "0";
    return arrows.length ? arrows : [[[digits], "that action"]];
  }

  nextAction() {
    return [this.chosen];
  }

  reset({ action, driver }) {
    if (!this.joystick && !this.held.size) this.chosen = (driver === "you" && action?.[0]) || 0;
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
    else if (this.joystick) this.chosen = 0;
  }

  choose(index) {
    this.chosen = index;
    this.listener.steered();
  }

  show({ action, chances }) {
    this.buttons.forEach((button, index) => {
      button.classList.toggle("taken", action?.[0] === index);
      if (!chances?.length) return;
      button.lastChild.firstChild.style.transform = `scaleX(${chances[0][index]})`;
      button.title = percent(chances[0][index]);
    });
  }
}

// The sliders hold the player's own action. Other drivers' actions are shown as marks, and move only positions.
export class Sliders extends Controls {
  constructor({ sliders, groups, integer }, hasAgent, listener) {
    super(listener);
    this.width = sliders.length;
    this.groups = groups.map(({ name, rows }) => {
      const group = { rows: rows.map((row) => this.#makeRow({ ...sliders[row.indices.at(-1)], ...row, integer })) };
      group.box = element("div", {}, ...group.rows.map(({ label }) => label));
      group.tab = element("button", {}, name);
      group.tab.onclick = () => {
        this.release();
        this.#open(group);
        listener.rebound();
      };
      return group;
    });
    this.rows = this.groups.flatMap(({ rows }) => rows);
    $("controls").append(...this.groups.map(({ box }) => box));
    $("groups").append(...this.groups.map(({ tab }) => tab));
    $("groups").hidden = groups.length < 2;
    this.#open(this.groups[0] ?? { rows: [] });
    this.reset();
    const marks = `Orange mark: last action.${hasAgent ? " Blue: agent's choice." : ""}`;
    $("advice").textContent = groups.length ? marks : "These recordings have no actions.";
  }

  get bindings() {
    return this.#keyed.map(({ name }, index) => [AXES[index].map((key) => SYMBOLS[key]), name]);
  }

  get #keyed() {
    return this.group.rows.slice(0, AXES.length);
  }

  // Also moves each position whose key is held.
  nextAction() {
    this.#keyed.forEach((row, axis) => {
      const nudge = this.#direction(axis) * (row.integer ? 1 : NUDGE);
      if (row.position && nudge) this.#set(row, row.input.valueAsNumber + nudge);
    });
    const action = Array(this.width);
    for (const { indices, input } of this.rows) for (const index of indices) action[index] = input.valueAsNumber;
    return action;
  }

  // For a new game or a reloaded page. `show` then sets the positions that are known.
  reset() {
    for (const row of this.rows) this.#set(row, row.position && !row.integer ? 0 : row.rest);
    for (const code of this.held) this.update(code);
  }

  uses(code) {
    return AXES.slice(0, this.#keyed.length).flat().includes(DIRECTIONS[code]);
  }

  update(code) {
    const axis = AXES.findIndex((keys) => keys.includes(DIRECTIONS[code]));
    const [row, direction] = [this.#keyed[axis], this.#direction(axis)];
    if (!row.position) this.#set(row, direction ? row.ends[Number(direction > 0)] : row.rest);
  }

  // With `follows`, positions move to the view's, except for one that the player is holding.
  show({ action, advice, first_action }, follows) {
    const pose = action ?? first_action;
    for (const row of this.rows) {
      const index = row.indices.at(-1);
      if (row.position && pose && follows && !row.input.matches(":active")) this.#set(row, pose[index]);
      [action, advice].forEach((values, kind) => {
        row.marks[kind].hidden = !values;
        if (values) row.marks[kind].style.left = `${100 * this.#share(row, values[index])}%`;
      });
    }
  }

  #makeRow(row) {
    row.input = element("input", { type: "range", min: row.ends[0], max: row.ends[1], step: row.integer ? 1 : "any" });
    row.output = element("output");
    row.marks = ["real", "model"].map((className) => element("i", { className, hidden: true }));
    const rail = element("div", { className: "rail" }, row.input, element("div", {}, ...row.marks));
    row.label = element("label", {}, element("span", { title: row.name }, row.name), rail, row.output);
    row.input.oninput = () => {
      this.#set(row, row.input.valueAsNumber);
      this.listener.touched();
    };
    row.input.onpointerdown = () => setTimeout(this.listener.touched); // by when the thumb has moved to the pointer
    row.input.onchange = () => this.listener.steered();
    return row;
  }

  #open(group) {
    this.group = group;
    for (const each of this.groups) {
      each.box.hidden = each !== group;
      press(each.tab, each === group);
    }
  }

  #direction(axis) {
    const [less, more] = AXES[axis].map((key) => this.directions.has(key));
    return more - less;
  }

  #share({ ends }, value) {
    return Math.min(Math.max((value - ends[0]) / (ends[1] - ends[0] || 1), 0), 1);
  }

  #set(row, value) {
    row.input.value = value;
    const [low, high] = row.shown;
    write(row.output, number(low + this.#share(row, value) * (high - low)));
  }
}
