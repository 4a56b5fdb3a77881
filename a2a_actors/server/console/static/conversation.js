// The open task, among the latest tasks of its context.

import { CallError, view } from "./calls.js";
import { arrange, byId, following, showId } from "./dom.js";
import { Transcript } from "./transcript.js";

const LIST_INTERVAL = 2000;

export class Conversation {
  open = null;
  #tasks = new Map();
  #listed = -Infinity;
  #isClosed = false;

  constructor(agent) {
    this.agent = agent;
    this.#arrange();
  }

  get contextId() {
    return [...this.#tasks.values()].find((task) => task.owner)?.owner.context ?? "";
  }

  get isBusy() {
    return [...this.#tasks.values()].some((task) => task.isWorking);
  }

  has(taskId) {
    return this.#tasks.has(taskId);
  }

  add(taskId) {
    if (!this.has(taskId)) this.#tasks.set(taskId, new Transcript(taskId));
    return this.#tasks.get(taskId);
  }

  select(taskId) {
    this.open = this.add(taskId);
    this.#arrange();
  }

  // Replies that are still on their way must not touch the page.
  close() {
    this.#isClosed = true;
  }

  redraw() {
    for (const task of this.#tasks.values()) task.draw(true);
  }

  async read() {
    const { open } = this;
    if (!open) return;
    await this.#readEvents(open);
    if (open.owner && performance.now() - this.#listed > LIST_INTERVAL) await this.#findOthers(open.owner);
    for (const task of this.#tasks.values()) {
      const mayChange = !task.state || task.isWorking || task.isAsking;
      if (task !== open && mayChange && !this.#isClosed) await this.#readEvents(task);
    }
  }

  async #findOthers(owner) {
    this.#listed = performance.now();
    try {
      for (const row of (await view(this.agent, "tasks", owner)).tasks) this.add(row.id);
    } catch (error) {
      if (!(error instanceof CallError)) throw error; // The list of tasks shows why there is none.
    }
  }

  async #readEvents(task) {
    let change;
    try {
      const reply = await view(this.agent, "events", { task: task.id, after: task.events.length });
      if (reply.events.length || task.isGone) change = () => task.take(reply);
    } catch (error) {
      if (!(error instanceof CallError)) throw error;
      // Anything else may pass, and the header or the list of tasks shows it meanwhile.
      if (error.status === 404 && !task.isGone) change = () => task.lose(error.message);
    }
    if (!change || this.#isClosed) return;
    const isNew = !task.state;
    following(byId("chat"), () => {
      change();
      this.#arrange();
    });
    if (isNew) this.open.node.scrollIntoView({ block: "end" });
  }

  #arrange() {
    const tasks = [...this.#tasks.values()].filter((task) => task.state).sort((one, other) => one.began - other.began);
    for (const task of tasks) task.node.classList.toggle("open", task === this.open);
    arrange(byId("chat"), tasks.map((task) => task.node));
    showId(byId("context"), this.contextId, "context");
  }
}

// An image has no height until it is decoded.
byId("chat").addEventListener("load", ({ target }) => following(byId("chat"), () => {}, target.height), { capture: true });
