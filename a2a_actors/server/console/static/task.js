// A task as the page shows it: the agent's answer in the chat, and the list of its events.

import { badge, byId, element, following, setBadge, showId } from "./dom.js";

const MOST_EVENTS = 500;
const LONGEST_SUMMARY = 120;

const stateOf = (status) => status.state.replace("TASK_STATE_", "").toLowerCase().replace("_", "-");

function textOf(part) {
  if ("text" in part) return part.text;
  if ("data" in part) return `${JSON.stringify(part.data, null, 2)}\n`;
  return `[${[part.filename ?? "file", part.mediaType, part.url].filter(Boolean).join(", ")}]\n`;
}

// The parts of one write go on separate lines.
const textsOf = (holder) =>
  (holder?.parts ?? [])
    .map(textOf)
    .reduce((all, text) => (!all || all.endsWith("\n") ? all + text : `${all}\n${text}`), "");

// One turn's bubble.
export class Answer {
  state = "submitted";
  taskId = "";
  contextId = "";
  #artifacts = new Map();
  #said = element("div", "said");
  #badge = badge(this.state);
  node = element("div", "bubble agent", this.#said, this.#badge);

  get isAsking() {
    return this.state.endsWith("-required");
  }

  get isWorking() {
    return this.state === "submitted" || this.state === "working";
  }

  // A Task's own artifacts are those of earlier turns, which have their bubbles.
  take({ task, statusUpdate, artifactUpdate }) {
    if (task) ({ id: this.taskId, contextId: this.contextId } = task);
    if (task || statusUpdate) this.show((task ?? statusUpdate).status);
    if (artifactUpdate) this.#write(artifactUpdate);
  }

  show(status) {
    this.state = stateOf(status);
    setBadge(this.#badge, this.state);
    this.#said.textContent = textsOf(status.message);
    this.#said.classList.toggle("progress", this.isWorking);
  }

  report(problem) {
    this.node.append(element("div", "problem", problem));
  }

  // The stream is over, and what became of the task is not known.
  lose(problem) {
    this.state = this.taskId ? "disconnected" : "refused";
    setBadge(this.#badge, this.state);
    this.report(problem);
  }

  #write({ artifact, append }) {
    if (!this.#artifacts.has(artifact.artifactId)) {
      const made = this.node.appendChild(element("div", "artifact"));
      if (artifact.name) made.dataset.name = artifact.name;
      this.#artifacts.set(artifact.artifactId, made);
    }
    const shown = this.#artifacts.get(artifact.artifactId);
    if (append && shown.lastChild) shown.lastChild.appendData(textsOf(artifact));
    else shown.replaceChildren(textsOf(artifact));
  }
}

// The latest events of one task. Making another takes the list over.
export class EventList {
  static current = null;
  taskId = "";
  #count = 0;
  #began = performance.now();

  constructor() {
    EventList.current = this;
    for (const id of ["events", "watched", "event-count"]) byId(id).replaceChildren();
  }

  add(batch) {
    if (EventList.current !== this) return;
    const list = byId("events");
    this.taskId ||= batch[0].event.task?.id ?? "";
    this.#count += batch.length;
    following(list, () => {
      list.append(...batch.slice(-MOST_EVENTS).map((each) => this.#row(each)));
      for (let extra = list.childElementCount - MOST_EVENTS; extra > 0; extra--) list.firstChild.remove();
    });
    showId(byId("watched"), this.taskId, "task");
    const shown = this.#count > MOST_EVENTS ? `last ${MOST_EVENTS} of ` : "";
    byId("event-count").textContent = shown + this.#count.toLocaleString("en");
  }

  report(problem) {
    if (EventList.current === this) byId("events").append(element("div", "problem", problem));
  }

  #row({ number, event }) {
    const { status, artifact } = event.task ?? event.statusUpdate ?? event.artifactUpdate;
    const text = textsOf(artifact ?? status.message).slice(0, LONGEST_SUMMARY);
    const summary = element(
      "summary",
      "",
      element("span", "number", number),
      element("span", "type", Object.keys(event)[0].replace("Update", "")),
      ...(status ? [badge(stateOf(status))] : []),
      element("span", "summary", artifact ? JSON.stringify(text) : text),
      element("span", "time", `${((performance.now() - this.#began) / 1000).toFixed(2)} s`),
    );
    const row = element("details", "", summary);
    const expand = () => row.append(element("pre", "", JSON.stringify(event, null, 2)));
    row.addEventListener("toggle", expand, { once: true });
    return row;
  }
}
