// The socket. It connects again by itself, to the same seat, so a game goes on where it was.

import { $, notify } from "./dom.js";

const FULL = 1013;

export class Link {
  seat = "";
  waiting = 0; // messages without a reply yet
  ready = false;
  #socket;
  #failures = 0;
  #newest = new Map();

  constructor(receive) {
    this.receive = receive;
    this.#open();
  }

  send(message) {
    if (!this.ready) return;
    this.waiting += 1;
    this.#socket.send(JSON.stringify(message));
  }

  // For a slider: while the server is busy, only the last message of a type is kept.
  sendNewest(message) {
    if (this.waiting) this.#newest.set(message.type, message);
    else this.send(message);
  }

  #open() {
    const address = new URL(`socket?seat=${this.seat}`, location.href);
    address.protocol = address.protocol.replace("http", "ws");
    this.#socket = new WebSocket(address);
    this.#socket.onmessage = (event) => this.#take(JSON.parse(event.data));
    this.#socket.onclose = (event) => {
      this.ready = false;
      this.#show(event.code === FULL ? "waiting for a place" : "reconnecting");
      if (event.code === FULL) notify(event.reason, 0);
      setTimeout(() => this.#open(), Math.min(200 * 2 ** this.#failures++, 3000));
    };
  }

  #take(reply) {
    this.waiting = Math.max(this.waiting - 1, 0);
    if (reply.type === "hello") {
      notify(this.seat && this.seat !== reply.seat ? "The server no longer had your session, so this is a new one." : "");
      Object.assign(this, { seat: reply.seat, ready: true, waiting: 0 });
      this.#failures = 0;
      this.#show("connected");
    }
    this.receive(reply);
    for (const [type, message] of this.#newest) {
      if (this.waiting) break;
      this.#newest.delete(type);
      this.send(message);
    }
  }

  #show(status) {
    $("status").textContent = status;
    $("status").classList.toggle("live", this.ready);
  }
}
