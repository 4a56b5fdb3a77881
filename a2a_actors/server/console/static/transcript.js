// One task in the conversation, added up from its events: what each side said, and its state.

import { linkTo } from "./address.js";
import { arrange, badge, element, setBadge, showId, stateName } from "./dom.js";
import { showPart } from "./parts.js";

const isText = (part) => part !== undefined && "text" in part;

// A message or an artifact. Its parts are kept apart, but a chunk's first text goes on from the text before it.
class Bubble {
  parts = [];
  #shown = new Map(); // by part

  constructor(className, name) {
    this.node = element("div", `bubble ${className}`);
    if (name) this.node.dataset.name = name;
  }

  append(parts) {
    const last = this.parts.at(-1);
    const joins = isText(last) && isText(parts[0]);
    if (joins) this.parts[this.parts.length - 1] = { ...last, text: last.text + parts[0].text };
    for (const part of parts.slice(joins ? 1 : 0)) this.parts.push(part);
    return this;
  }

  draw(afresh) {
    const isAgents = !this.node.classList.contains("user");
    const old = afresh ? new Map() : this.#shown;
    const parts = this.parts.filter((part) => part.text !== "");
    this.#shown = new Map(parts.map((part) => [part, old.get(part) ?? element("div", "part", showPart(part, isAgents))]));
    arrange(this.node, [...this.#shown.values()]);
  }
}

export class Transcript {
  #state = "";
  isGone = false;
  events = [];
  owner = null; // {tenant, caller, context}
  #bubbles = new Set();
  #artifacts = new Map();
  #untaken = new Map(); // messages in the task's inbox, by id
  #received = new Set();
  #progress = null;
  #badge = badge("");
  #problem = element("span", "problem");
  #footer;
  node = element("article", "task");

  constructor(id) {
    this.id = id;
    const link = Object.assign(showId(element("a", "id"), id, "task"), { href: linkTo({ task: id }), tabIndex: -1 });
    this.#footer = element("footer", "", this.#badge, link, this.#problem);
  }

  get state() {
    return this.isGone ? "gone" : this.#state;
  }

  get isAsking() {
    return this.state.endsWith("-required");
  }

  get isWorking() {
    return this.state === "submitted" || this.state === "working";
  }

  get began() {
    return Date.parse(this.events[0]?.event.statusUpdate.status.timestamp) || 0;
  }

  take({ owner, events }) {
    this.owner = owner;
    this.isGone = false;
    for (const each of events) {
      this.events.push(each);
      if (each.received) this.#receive(each.received);
      if (each.event.statusUpdate) this.#setStatus(each.event.statusUpdate.status);
      else this.#write(each.event.artifactUpdate);
    }
    this.#problem.textContent = "";
    this.draw();
  }

  // A message to a working task joins its events only when the turn takes it.
  expect({ messageId, parts }) {
    if (!this.#received.has(messageId)) this.#untaken.set(messageId, new Bubble("user untaken", "Not read yet").append(parts));
    this.draw();
  }

  lose(problem) {
    this.isGone = true;
    this.#problem.textContent = problem;
    this.draw();
  }

  draw(afresh = false) {
    const bubbles = [...this.#bubbles, this.#progress, ...this.#untaken.values()].filter(Boolean);
    for (const bubble of bubbles) bubble.draw(afresh);
    arrange(this.node, [...bubbles.map((bubble) => bubble.node), this.#footer]);
    setBadge(this.#badge, this.state);
  }

  #receive({ messageId, parts }) {
    this.#received.add(messageId);
    this.#untaken.delete(messageId);
    this.#bubbles.add(new Bubble("user").append(parts));
  }

  #setStatus({ state, message }) {
    this.#state = stateName(state);
    const said = message?.role === "ROLE_AGENT" && new Bubble(this.isWorking ? "progress" : "agent").append(message.parts);
    if (this.isWorking) this.#progress = said || this.#progress;
    // Some agents give their whole answer as a working status, so that stays unless something else answers.
    else if (said || this.#artifacts.size) this.#progress = null;
    if (said && !this.isWorking) this.#bubbles.add(said);
  }

  #write({ artifact, append }) {
    const id = artifact.artifactId;
    const bubble = this.#artifacts.get(id) ?? new Bubble("agent artifact", artifact.name);
    if (!append) bubble.parts = [];
    this.#artifacts.set(id, bubble.append(artifact.parts));
    this.#bubbles.add(bubble);
    if (artifact.metadata?.["a2a-actors/withdrawn"]) {
      this.#artifacts.delete(id);
      this.#bubbles.delete(bubble);
    }
  }
}
