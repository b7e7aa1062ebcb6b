// Small helpers. Text always enters the page as text nodes, never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function number(value) {
  const digits = Number.isInteger(value) || Math.abs(value) >= 100 ? 0 : 2;
  return value.toFixed(digits).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
}

export const track = () => element("span", { className: "track" }, element("span"));

export function fill(bar, share) {
  bar.style.display = "block";
  bar.firstChild.style.width = `${100 * share}%`;
}

// Sets a slider, and keeps the output beside it in step.
export function slide(input, value) {
  input.max = Math.max(input.max, value);
  input.value = value;
  input.oninput = () => (input.nextElementSibling.value = input.value);
  input.oninput();
}

let hiding;

export function notify(text, seconds = 6) {
  Object.assign($("notice"), { textContent: text, hidden: !text });
  clearTimeout(hiding);
  if (seconds) hiding = setTimeout(() => ($("notice").hidden = true), 1000 * seconds);
}
