// What only the agent's operator may see of the open task: its turns and steps, and why it failed.

import { linkTo } from "./address.js";
import { arrange, badge, button, byId, clock, duration, element, showId, stateName } from "./dom.js";
import { json, longText } from "./parts.js";
import { waitOf } from "./tasks.js";

const MOST_STEPS = 200; // of one turn, until more are asked for
const LONGEST_RESULT = 2000; // likewise

let drawn = new Map(); // by what each block shows, so that one that has not changed keeps its element
let allStepsOf = "";

const took = ({ started, ended }) => (ended ? duration((Date.parse(ended) - Date.parse(started)) / 1000) : "");

function facts({ row, task, interruptions, webhooks, events }) {
  const retried = task.metadata?.["a2a-actors/retry-of"];
  const all = [
    ["Task", row.id],
    ["Context", row.contextId],
    ["Caller", row.caller],
    ["Tenant", row.tenant],
    ["Now", row.waitsFor && `${waitOf(row)}, since ${clock(row.since)}`],
    ["Replica", row.replica],
    ["Restarts", interruptions],
    ["Retry of", typeof retried === "string" && Object.assign(showId(element("a", ""), retried), { href: linkTo({ task: retried }) })],
    ...webhooks.map((hook) => ["Webhook", `${hook.url} has had ${hook.delivered} of ${events} events`]),
  ];
  return element("dl", "", ...all.filter(([, value]) => value).flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
}

function stepRow(step, retry) {
  const attempts = step.attempts > 1 && element("span", "note", `${step.attempts} attempts`);
  return element(
    "div",
    `step ${step.error ? "failed" : step.ended ? "done" : "under-way"}`,
    element(
      "div",
      "line",
      element("span", "step-name", step.name),
      attempts,
      element("span", "time", took(step) || "not ended"),
      retry && button("Retry from here", () => retry(step.name), "small"),
    ),
    step.error ? longText(step.error, "plain problem", LONGEST_RESULT) : step.result !== null && json(step.result, LONGEST_RESULT),
  );
}

function turnRow(turn, number) {
  const times = [clock(turn.started), took(turn)].filter(Boolean).join(", ");
  return element("div", "line turn", element("h3", "", `Turn ${number}`), badge(stateName(turn.state)), element("span", "time", times));
}

// Yields [what a block shows, a function that makes it].
function* blocks(report, retry) {
  const { row, turns, traceback, heldBecause } = report;
  const known = facts(report);
  yield [known.textContent, () => known];
  for (const [index, turn] of turns.entries()) {
    yield [[index, { ...turn, steps: 0 }], () => turnRow(turn, index + 1)];
    const canRetry = stateName(row.state) === "failed" && turn === turns.at(-1);
    const skipped = allStepsOf === row.id ? 0 : Math.max(turn.steps.length - MOST_STEPS, 0);
    const showAll = () => {
      allStepsOf = row.id;
      showTimeline(report, retry);
    };
    if (skipped) yield [[index, skipped], () => button(`Show earlier steps (${skipped})`, showAll)];
    const names = new Set(); // A retry starts from the first step of a name.
    for (const [place, step] of turn.steps.entries()) {
      const offersRetry = canRetry && !names.has(step.name);
      names.add(step.name);
      if (place >= skipped) yield [[index, place, step, offersRetry], () => stepRow(step, offersRetry && retry)];
    }
  }
  for (const [heading, text, style] of [["Held because", heldBecause, "code"], ["Traceback", traceback, "code traceback"]]) {
    if (text) yield [[heading, text], () => element("div", "cause", element("h3", "", heading), longText(text, style))];
  }
}

export function showTimeline(report, retry) {
  const keyed = [...blocks(report, retry)].map(([shows, make]) => [JSON.stringify([report.row.id, shows]), make]);
  drawn = new Map(keyed.map(([key, make]) => [key, drawn.get(key) ?? make()]));
  arrange(byId("timeline"), [...drawn.values()]);
  byId("retry").hidden = !(stateName(report.row.state) === "failed" || report.row.stuck === "held");
}

export function showNoTimeline(reason) {
  byId("timeline").replaceChildren();
  byId("timeline").dataset.empty = reason;
  byId("retry").hidden = true;
}
