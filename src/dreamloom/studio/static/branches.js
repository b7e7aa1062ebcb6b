// The scrubber, the list of branches, and the questions asked before any history is deleted.

import { $, ask, count, element, press, write } from "./dom.js";

const KINDS = { model: "Model", real: "With real", recording: "Recording" };

export class Branches {
  // `send` pauses the game first.
  constructor(send, pause) {
    this.send = send;
    $("delete").onclick = () => {
      pause();
      const { branch, last } = this.view;
      ask(`Delete branch ${branch}?`, `It has ${count(last, "step")}. Those that other branches share are kept.`, {
        Cancel: null,
        Delete: () => send({ type: "delete", branch }),
      });
    };
  }

  show(view) {
    const { step, length, branch, branches, memory } = view;
    $("scrub").max = length;
    if (!$("scrub").matches(":active")) $("scrub").value = step;
    write($("step"), `step ${step}`);
    write($("last"), `of ${length}`);
    write($("memory"), `history ${Math.min(Math.floor(100 * memory), 100)}% full`);
    $("delete").hidden = branches.length < 2;
    const list = $("branches");
    const numbers = String(branches.map(([each]) => each));
    if (list.dataset.numbers !== numbers) {
      list.dataset.numbers = numbers;
      list.replaceChildren(...branches.map(([each]) => element("button", { onclick: () => this.send({ type: "branch", branch: each }) })));
    }
    branches.forEach(([each, last, kind], index) => {
      write(list.children[index], `Branch ${each} · ${KINDS[kind]} · ${count(last, "step")}`);
      press(list.children[index], each === branch);
    });
    if (branch !== this.view?.branch) list.scrollLeft = list.querySelector('[aria-pressed="true"]').offsetLeft - list.clientWidth / 2;
    this.view = view;
  }

  // Asks what to do at a limit. `refused` is the message that the limit has stopped.
  askForRoom({ full, refused, branch, branches }) {
    const others = branches.map(([each]) => each).filter((each) => each !== branch);
    const choices = { "Keep everything": null };
    if (others.length) {
      choices["Delete the other branches"] = () => {
        for (const each of others) this.send({ type: "delete", branch: each });
        this.send(JSON.parse(refused));
      };
    }
    const advice = others.length ? "delete single branches" : "start a new game and then delete this one";
    ask("The history is full", `It holds at most ${full}, and nothing has been deleted. You can still rewind, save, and ${advice}.`, choices);
  }
}
