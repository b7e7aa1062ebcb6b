// The page for a generator. Each method that is named as a reply's type takes that reply.

import { $, element, slide } from "./dom.js";

const COUNT = 12;

export class Generator {
  seed = 0;

  constructor(link, hello) {
    this.link = link;
    $("prompt").parentElement.hidden = hello.condition === "none";
    $("asks").textContent = hello.condition === "label" ? "Label" : "Text";
    $("examples").append(...hello.examples.map((value) => element("option", { value })));
    $("prompt").value = hello.examples[0] ?? "";
    $("guidance").parentElement.hidden = hello.guidance === null;
    slide($("guidance"), Math.min(hello.guidance ?? 1, 10));
    slide($("steps"), hello.denoising);
    $("guidance").onchange = $("steps").onchange = () => this.ask();
    $("shuffle").onclick = () => this.ask(++this.seed);
    $("asking").onsubmit = (event) => {
      event.preventDefault();
      this.ask();
    };
  }

  ask() {
    const settings = { guidance: $("guidance").valueAsNumber, denoising: $("steps").valueAsNumber };
    this.link.sendNewest({ type: "generate", prompt: $("prompt").value, seed: this.seed, count: COUNT, ...settings });
    $("pictures").className = "waiting";
  }

  hello() {
    this.ask();
  }

  pictures({ prompt, pictures }) {
    $("caption").textContent = prompt || "Without a condition";
    $("pictures").replaceChildren(...pictures.map((src) => element("img", { src, alt: prompt })));
    $("pictures").className = "";
  }

  error() {
    $("pictures").className = "";
  }
}
