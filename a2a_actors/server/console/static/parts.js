// The parts of a message or an artifact, as elements. Nothing in a part runs, and no URL in one is fetched.

import { button, byId, element } from "./dom.js";
import { link, markdown } from "./markdown.js";

// A browser takes seconds to lay out megabytes of text, so more than this is shown only on request.
const SHOWN_AT_FIRST = 50_000;
// Not SVG, which is a document: opened in a tab of its own, it could run and fetch.
const PREVIEWED = /^image\/(png|jpeg|gif|webp|avif)$/i;

function save(content, name) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(element("a", ""), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function longText(text, className = "plain", shown = SHOWN_AT_FIRST) {
  const made = element("div", className, text.slice(0, shown));
  if (text.length > shown) {
    const count = `${shown.toLocaleString("en")} of ${text.length.toLocaleString("en")} characters`;
    const more = button("Show more", () => made.replaceWith(longText(text, className, shown * 4)));
    made.append(element("div", "clipped", count, more, button("Save all", () => save(text, "text.txt"))));
  }
  return made;
}

export const json = (value, shown) => longText(JSON.stringify(value, null, 2), "code", shown);

function size(bytes) {
  if (bytes < 1000) return `${bytes} B`;
  return bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

function file({ raw, url, filename, mediaType = "" }) {
  const name = element("span", "filename", filename || "file");
  if (raw === undefined) return element("div", "file", name, element("span", "note", mediaType), link(url, url) ?? element("span", "", url));
  const bytes = () => Uint8Array.from(atob(raw), (character) => character.charCodeAt(0));
  const length = (raw.length / 4) * 3 - raw.slice(-2).split("=").length + 1;
  const image = () => Object.assign(element("img", ""), { src: `data:${mediaType};base64,${raw}`, alt: "No preview" });
  const preview = PREVIEWED.test(mediaType) && element("div", "preview", image());
  const facts = element("span", "note", [mediaType, size(length)].filter(Boolean).join(", "));
  return element("div", "file", preview, name, facts, button("Save", () => save(bytes(), filename || "file")));
}

export function showPart(part, isAgents) {
  if ("data" in part) return json(part.data);
  if (!("text" in part)) return file(part);
  const isMarkdown = isAgents && byId("markdown").checked && [undefined, "text/markdown"].includes(part.mediaType);
  return isMarkdown && part.text.length <= SHOWN_AT_FIRST ? markdown(part.text) : longText(part.text);
}

// One line that stands for the parts.
export function summaryOf(parts, longest) {
  const words = (part) => part.text ?? ("data" in part ? JSON.stringify(part.data) : `[${part.filename ?? "file"}]`);
  return parts.slice(0, longest).map((part) => words(part).slice(0, longest)).join(" ").slice(0, longest);
}
