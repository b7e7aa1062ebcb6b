// The dialog for choosing one of the run's stored episodes.

import { $, count, element, number, press, slide } from "./dom.js";
import { show } from "./screen.js";

export class Library {
  first = 0;

  // The held-out episodes are numbered after the others.
  constructor(link, { episodes: total, heldout }, start) {
    Object.assign(this, { link, ranges: [[0, total - heldout], [total - heldout, total]] });
    $("splits").hidden = !heldout;
    this.ranges.forEach(([first], index) => ($("splits").children[index].onclick = () => this.turnTo(first)));
    $("earlier").onclick = () => this.turnTo(this.first - this.page);
    $("later").onclick = () => this.turnTo(this.first + this.page);
    $("frame").addEventListener("input", () => link.sendNewest({ type: "preview", ...this.place }));
    $("start").onclick = () => this.chosen === undefined || start(this.place);
  }

  open() {
    $("library").showModal();
    if (this.chosen === undefined) this.turnTo(0);
  }

  preview({ cameras }) {
    show($("preview").firstChild, cameras);
  }

  get place() {
    return { episode: this.chosen, frame: $("frame").valueAsNumber };
  }

  turnTo(first) {
    this.link.sendNewest({ type: "episodes", first });
  }

  list({ episodes, page }) {
    Object.assign(this, { page, first: episodes[0].number });
    const split = Number(this.first >= this.ranges[0][1]);
    const [start, end] = this.ranges[split];
    episodes = episodes.slice(0, end - this.first);
    [...$("splits").children].forEach((button, index) => press(button, index === split));
    $("page").textContent = `${this.first - start + 1}–${this.first - start + episodes.length} of ${end - start}`;
    $("earlier").disabled = this.first === start;
    $("later").disabled = this.first + page >= end;
    const buttons = episodes.map((episode) => {
      const summary = `${count(episode.steps, "step")}${episode.score === null ? "" : ` · score ${number(episode.score)}`}`;
      const button = element("button", {}, element("span", {}, episode.name), element("span", {}, summary));
      button.onclick = () => {
        buttons.forEach((each) => press(each, each === button));
        this.chosen = episode.number;
        $("instruction").textContent = episode.text;
        $("frame").max = episode.steps;
        slide($("frame"), 0);
        this.link.sendNewest({ type: "preview", ...this.place });
      };
      return button;
    });
    $("episodes").replaceChildren(...buttons);
    buttons[0].onclick();
  }
}
