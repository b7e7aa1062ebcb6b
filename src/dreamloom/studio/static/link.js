// The socket. The tab stores its seat, so after a lost connection or a reload it returns to the same game.

import { $, notify } from "./dom.js";

const FULL = 1013;
const REPLACED = 4000;
const SEAT = "dreamloom-seat";
const SLOW = 3000; // milliseconds without a reply

export class Link {
  waiting = 0; // messages without a reply yet
  sent = 0;
  ready = false;
  resumed = false; // whether the server still had this tab's session
  #socket;
  #failures = 0;
  #newest = new Map();
  #watchdog;

  constructor(receive, interrupted) {
    Object.assign(this, { receive, interrupted });
    $("reclaim").onclick = () => this.#open();
    $("separate").onclick = () => {
      sessionStorage.removeItem(SEAT);
      location.reload();
    };
    this.#open();
  }

  get answered() {
    return this.sent - this.waiting;
  }

  // Messages arrive in the order of the calls, including those that `sendNewest` has held back.
  send(message) {
    if (!this.ready) return;
    this.#flush();
    this.#write(message);
  }

  // For a slider: while the server is busy, only the last message of a type is kept.
  sendNewest(message) {
    if (this.waiting) this.#newest.set(message.type, message);
    else this.send(message);
  }

  #flush() {
    for (const message of this.#newest.values()) this.#write(message);
    this.#newest.clear();
  }

  #write(message) {
    this.#socket.send(JSON.stringify(message));
    this.sent++;
    if (++this.waiting === 1) this.#watch();
  }

  #watch() {
    clearTimeout(this.#watchdog);
    if (this.waiting) this.#watchdog = setTimeout(() => this.#show("waiting for the server"), SLOW);
  }

  #open() {
    const address = new URL(`socket?seat=${sessionStorage.getItem(SEAT) ?? ""}`, location.href);
    address.protocol = address.protocol.replace("http", "ws");
    this.#socket?.close();
    const socket = (this.#socket = new WebSocket(address));
    socket.onmessage = (event) => socket === this.#socket && this.#take(JSON.parse(event.data));
    socket.onclose = (event) => socket === this.#socket && this.#closed(event);
  }

  #closed({ code, reason }) {
    Object.assign(this, { ready: false, waiting: 0 });
    this.#newest.clear();
    this.#watch();
    this.interrupted();
    if (code === REPLACED) return this.#block("open in another tab", "This game is open in another tab", "", true);
    if (code === FULL) this.#block("waiting for a place", reason, "This page joins as soon as a player leaves.");
    else this.#block("disconnected", "The server is not answering", "Check that 'dreamloom play' is still running. This page keeps trying.");
    setTimeout(() => this.#open(), Math.min(200 * 2 ** this.#failures++, 3000));
  }

  #take(reply) {
    this.waiting = Math.max(this.waiting - 1, 0);
    if (reply.type === "hello") {
      const earlier = sessionStorage.getItem(SEAT);
      sessionStorage.setItem(SEAT, reply.seat);
      Object.assign(this, { ready: true, resumed: earlier === reply.seat });
      if (earlier && !this.resumed) notify("The server no longer had your session, so this is a new one.", "long");
      this.#failures = 0;
      $("offline").hidden = true;
    }
    this.#show("connected");
    this.#watch();
    this.receive(reply);
    if (!this.waiting) this.#flush();
  }

  #block(status, title, advice, asks = false) {
    this.#show(status);
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    $("offline").querySelector("h2").textContent = title;
    $("offline").querySelector("p").textContent = advice;
    $("reclaim").parentElement.hidden = !asks;
    $("offline").hidden = false;
  }

  #show(status) {
    if ($("status").textContent === status) return;
    $("status").textContent = status;
    $("status").classList.toggle("live", status === "connected");
  }
}
