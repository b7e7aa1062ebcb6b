// Cameras and other values, drawn into a box.

import { element, fill, number, track } from "./dom.js";

const seen = new Map(); // the least and the greatest of each value so far, shared so that real and model compare

export function show(box, { cameras, values }) {
  const rows = values.flatMap(([key, list]) => list.map((value, index) => [`${key.slice(-16)}[${index}]`, value]));
  const layout = JSON.stringify([cameras.map(([name]) => name), rows.length]);
  if (box.dataset.layout !== layout) {
    box.dataset.layout = layout;
    const cell = (content = "") => element("td", {}, content);
    const lines = rows.map(([name]) => element("tr", {}, cell(name), cell(track()), cell()));
    box.replaceChildren(
      ...cameras.map(([name]) => element("div", {}, element("img", { alt: name }), cameras.length > 1 ? name : "")),
      ...(rows.length ? [element("table", {}, ...lines)] : []),
    );
  }
  box.querySelectorAll("img").forEach((picture, index) => (picture.src = cameras[index][1]));
  box.querySelectorAll("tr").forEach((line, index) => {
    const [name, value] = rows[index];
    const [low, high] = seen.get(name) ?? [-1, 1];
    seen.set(name, [Math.min(low, value), Math.max(high, value)]);
    fill(line.querySelector(".track"), Math.min(Math.max((value - low) / (high - low), 0), 1));
    line.lastChild.textContent = number(value);
  });
}
