// The curves of the current branch: tracks along the whole timeline, and recent observations, real against imagined.

import { $, element, number, percent, write } from "./dom.js";

const WINDOW = 100; // steps in an observation's plot
const REDRAW = { paused: 30, playing: 220 }; // milliseconds between drawings, which would else delay the frames
const AXIS = 48; // pixels for the labels of a tall plot
const THUMB = 8; // pixels from each end of the scrubber to the middle of its thumb

const outputs = (tag) => ["model", "real"].map((className) => element(tag, { className }));

export class Charts {
  points = new Map(); // by step
  fetching = false;

  constructor(link, hello) {
    this.link = link;
    const add = (name, title, model, options = {}) => {
      const track = { canvas: element("canvas"), outputs: outputs("span"), model, format: number, ...options };
      track.row = element("div", { className: "lane", title }, element("span", {}, name), track.canvas, element("output", {}, ...track.outputs));
      $("tracks").append(track.row);
      return track;
    };
    const clipped = hello.clipped ? " Both count rewards clipped to ±1, as the model learned them." : "";
    const uncertainty =
      hello.spread === null
        ? "How much more the model's ensemble disagrees here than on its training data."
        : "The standard deviation between 4 samples of this step's observation. It is 0 for a model that does not sample.";
    const real = (point) => point.real_score;
    const difference = hello.pixels ? percent : number; // Pixels differ by a share of their range.
    const missing = () => ($("spread").hidden || $("spread").checked ? "–" : "off");
    this.tracks = [
      hello.rewarded && add(hello.clipped ? "Clipped return" : "Return", `The model's (blue) and the real one (orange), over the same steps.${clipped}`, (point) => point.score, { real }),
      hello.agent && add("Value", "The discounted return that the agent's critic expects from here.", (point) => point.value),
      add("Drift", "The root mean square difference between the model's observation and the real one.", (point) => point.drift, { floor: 0, format: difference }),
      add("Uncertainty", uncertainty, (point) => point.uncertainty, { floor: 0, missing, format: hello.spread === null ? number : difference }),
      add("Chance of ending", "The model's probability that this step ends the episode.", (point) => point.termination, { floor: 0, ceiling: 1, format: percent }),
    ].filter(Boolean);
    this.drift = this.tracks.at(-3).row;
    this.tracks.at(-2).row.firstChild.append($("spread"));
    this.plots = hello.curves.map(([field, name], index) => {
      const plot = { field, canvas: element("canvas"), outputs: outputs("output") };
      plot.box = element("div", { className: "plot" }, element("p", {}, element("span", { title: name }, name), ...plot.outputs), plot.canvas);
      return Object.assign(plot, { model: (point) => point.values[index], real: (point) => point.real_values?.[index] });
    });
    $("curves").querySelector(".plots").append(...this.plots.map(({ box }) => box));
    const shown = hello.entries > hello.curves.length ? ` (the first ${hello.curves.length} of ${hello.entries})` : "";
    $("curves").querySelector("h3").append(shown);
    addEventListener("resize", () => this.#schedule());
  }

  clear() {
    this.points.clear();
    this.fetching = false;
  }

  show(view, playing) {
    if (view.branch !== this.view?.branch) this.points.clear();
    Object.assign(this, { view, playing });
    this.points.set(view.step, view.point);
    this.drift.hidden = !view.start.real && !view.recording;
    this.#fetchMissing();
    this.#schedule();
  }

  extend({ branch, first, points }) {
    this.fetching = false;
    if (branch === this.view.branch) points.forEach((point, index) => this.points.set(first + index, point));
    this.#fetchMissing();
    this.#schedule();
  }

  #fetchMissing() {
    if (this.fetching || this.points.size > this.view.last) return;
    let first = 0;
    while (this.points.has(first)) first++;
    this.fetching = true;
    this.link.send({ type: "history", first });
  }

  #schedule() {
    this.timer ??= setTimeout(() => {
      this.timer = null;
      if (this.view) this.#draw();
    }, this.playing ? REDRAW.playing : REDRAW.paused);
  }

  #draw() {
    const { step, length, point, fields, real } = this.view;
    const style = getComputedStyle(document.body);
    const colors = Object.fromEntries(["accent", "warm", "soft"].map((name) => [name, style.getPropertyValue(`--${name}`)]));
    $("curves").querySelector("p .real").hidden = !real;
    for (const track of this.tracks) {
      const [own, other] = [track.model(point), track.real?.(point)];
      const text = own === null ? (track.missing?.() ?? "–") : track.format(own);
      write(track.outputs[0], text);
      write(track.outputs[1], other == null ? "" : number(other));
    }
    for (const plot of this.plots) {
      plot.box.hidden = !fields.includes(plot.field);
      [plot.model, plot.real].forEach((read, index) => write(plot.outputs[index], read(point) == null ? "" : number(read(point))));
    }
    for (const track of this.tracks) this.#plot(track, [0, length], THUMB, colors);
    const first = Math.max(0, Math.min(step - WINDOW / 2, length - WINDOW));
    const last = Math.min(first + WINDOW, Math.max(length, first + WINDOW / 5));
    for (const plot of this.plots) this.#plot(plot, [first, last], 4, colors);
  }

  #plot({ canvas, model, real, floor = Infinity, ceiling = -Infinity }, [first, last], margin, colors) {
    const { width, height, top, bottom } = canvas.getBoundingClientRect();
    if (!width || bottom < -innerHeight || top > 2 * innerHeight) return;
    const size = { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) };
    if (canvas.width !== size.width || canvas.height !== size.height) Object.assign(canvas, size);
    const pen = canvas.getContext("2d");
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, width + 1, height + 1);
    const lines = [[real, colors.warm], [model, colors.accent]].filter(([read]) => read);
    const series = lines.map(([read]) => this.#series(read, first, last, width));
    const values = series.flat().map(([, value]) => value);
    const [low, high] = [Math.min(floor, ...values), Math.max(ceiling, ...values)];
    const labelled = height > 60;
    const left = labelled ? AXIS : margin;
    const x = (step) => left + ((step - first) / (last - first || 1)) * (width - left - margin);
    const y = (value) => 3 + (high > low ? (high - value) / (high - low) : low === floor ? 1 : 0.5) * (height - 6);
    pen.fillStyle = colors.soft;
    pen.fillRect(x(this.view.step) - 0.5, 0, 1, height);
    if (labelled && high > low) {
      Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right" });
      pen.fillText(number(high), AXIS - 5, 12);
      pen.fillText(number(low), AXIS - 5, height - 4);
    }
    lines.forEach(([read, color], index) => {
      Object.assign(pen, { strokeStyle: color, fillStyle: color, lineWidth: 1.5, lineJoin: "round" });
      pen.beginPath();
      for (const [step, value] of series[index]) pen.lineTo(x(step), y(value));
      pen.stroke();
      const now = read(this.view.point);
      if (now == null) return;
      pen.beginPath();
      pen.arc(x(this.view.step), y(now), 2.5, 0, 2 * Math.PI);
      pen.fill();
    });
  }

  // Returns [step, value] pairs. With more steps than pixels, each pixel keeps its extremes, so that spikes stay visible.
  #series(read, first, last, width) {
    const stride = Math.ceil((last - first + 1) / width);
    const pairs = [];
    for (let start = first; start <= last; start += stride) {
      let [low, high] = [Infinity, -Infinity];
      for (let step = start; step < start + stride && step <= last; step++) {
        const value = this.points.has(step) ? read(this.points.get(step)) : null;
        if (value == null) continue;
        low = Math.min(low, value);
        high = Math.max(high, value);
      }
      if (low <= high) pairs.push([start, low]);
      if (low < high) pairs.push([start, high]);
    }
    return pairs;
  }
}
