// The actor tree. Rows are kept between pictures, so that a refresh takes away no click, focus or selection.

import { duration, element, showId } from "./dom.js";

function newBranch({ kind, name = "" }, watch) {
  const label = showId(element(kind === "task" ? "button" : "span", "name"), name);
  if (kind === "task") Object.assign(label, { tabIndex: -1, onclick: () => watch(name) });
  const cells = ["detail", "limit", "waiting", "deadline"].map((column) => element("span", column));
  const lead = kind === "more" ? [] : [element("span", "kind", kind), ...(name ? [label] : [])];
  return element("div", "branch", element("div", "actor", ...lead, ...cells));
}

function fill(row, { detail = "", waiting = "", deadline }) {
  const cells = { detail, waiting, limit: deadline?.[0] ?? "", deadline: deadline ? duration(deadline[1]) : "" };
  for (const [column, value] of Object.entries(cells)) {
    const cell = row.querySelector(`.${column}`);
    if (cell.textContent !== String(value)) cell.textContent = cell.title = value;
  }
  row.querySelector(".waiting").classList.toggle("some", waiting > 0);
}

export function showActors(parent, nodes, watch) {
  const old = new Map([...parent.querySelectorAll(":scope > .branch")].map((each) => [each.dataset.key, each]));
  const keys = nodes.map((node, index) => `${node.kind} ${node.name ?? index}`);
  for (const [key, branch] of old) if (!keys.includes(key)) branch.remove();
  let place = parent.querySelector(":scope > .branch");
  nodes.forEach((node, index) => {
    const branch = old.get(keys[index]) ?? newBranch(node, watch);
    old.delete(keys[index]);
    branch.dataset.key = keys[index];
    if (branch === place) place = place.nextElementSibling;
    else parent.insertBefore(branch, place);
    fill(branch.firstChild, node);
    showActors(branch, node.children ?? [], watch);
  });
}
