// Small helpers. Text always enters the page as text nodes, never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Leaves unchanged text alone, which saves the browser a layout at each step.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const press = (button, pressed) => button.setAttribute("aria-pressed", pressed);

export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;

export function number(value) {
  const size = Math.abs(value);
  const digits = Number.isInteger(value) || size >= 100 ? 0 : size < 0.1 ? 3 : 2;
  return value.toFixed(digits).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
}

export function percent(probability) {
  const share = 100 * probability;
  return share === 0 ? "0%" : share < 0.01 ? "<0.01%" : `${share.toFixed(share < 1 ? 2 : share < 10 ? 1 : 0)}%`;
}

// Sets a slider, and keeps the output beside it in step.
export function slide(input, value) {
  input.max = Math.max(input.max, value);
  input.value = value;
  input.oninput = () => (input.nextElementSibling.value = input.value);
  input.oninput();
}

const NOTICE_TIMES = { brief: 6000, long: 15000 }; // milliseconds
let hiding;

// A "brief" or "long" notice goes by itself. A "busy" one waits for the next, and an "error" for the player's next action.
export function notify(text, kind = "brief") {
  const notice = Object.assign($("notice"), { hidden: !text, className: kind });
  notice.firstChild.textContent = text;
  notice.lastChild.onclick = () => notify("");
  clearTimeout(hiding);
  if (kind in NOTICE_TIMES) hiding = setTimeout(() => (notice.hidden = true), NOTICE_TIMES[kind]);
}

export function clearError() {
  if ($("notice").className === "error") notify("");
}

// Shows a question. `choices` maps each button's label to its function. The title has the focus, so that a game's keys press none.
export function ask(title, text, choices) {
  const dialog = $("question");
  if (dialog.open) return;
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = text;
  const buttons = Object.entries(choices).map(([label, onclick]) => element("button", { onclick }, label));
  dialog.querySelector("form").replaceChildren(...buttons);
  dialog.showModal();
}
