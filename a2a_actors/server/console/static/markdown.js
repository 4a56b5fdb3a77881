// The Markdown that agents commonly write, built as elements. HTML in it stays text, and an image is only a link.
// Each pattern is anchored or bounded, and so is nesting, so that no text takes long.

import { element } from "./dom.js";

const DEEPEST = 8;
const MOST_COLUMNS = 30;

const FENCE = /^ {0,3}(`{3,}|~{3,})[^`~]*$/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^ {0,3}(-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) /;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]~|#>])/,
    /`(?<code>[^`\n]{1,500})`/,
    /(?<image>!?)\[(?<label>[^[\]\n]{0,300})\]\((?<url>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})\)/,
    /\*\*(?<strong>[^\s*].{0,500}?)(?<!\s)\*\*(?!\*)/,
    /~~(?<del>[^\s~][^~\n]{0,500})~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_][^*_\n]{0,500})(?<!\s)\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

// Only a click follows a link, and only to the web. Its title shows where it leads.
export function link(url, ...label) {
  if (!/^https?:\/\//i.test(url) || !URL.canParse(url)) return null;
  const { href } = new URL(url);
  return Object.assign(element("a", "", ...label), { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function inline(text, depth = 0) {
  const made = new DocumentFragment();
  let end = 0;
  for (const found of depth < DEEPEST ? text.matchAll(INLINE) : []) {
    made.append(text.slice(end, found.index), span(found, depth + 1));
    end = found.index + found[0].length;
  }
  made.append(text.slice(end));
  return made;
}

function span({ 0: source, groups }, depth) {
  const { escaped, code, image, label, url } = groups;
  if (escaped) return escaped;
  if (code) return element("code", "", code);
  if (url) return link(url, image && "Image: ", inline(label || url, label ? depth : DEEPEST)) ?? source;
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return element(tag, "", inline(groups[tag], depth));
}

const cellsOf = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
const tableRow = (tag, line) => element("tr", "", ...cellsOf(line).map((cell) => element(tag, "", inline(cell.trim()))));
const isTableRow = (line) => line.includes("|") && cellsOf(line).length <= MOST_COLUMNS;

function blocks(lines, depth) {
  const made = new DocumentFragment();
  let at = 0;
  const takeWhile = (holds) => {
    const start = at;
    while (at < lines.length && holds(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => TABLE_RULE.test(lines[at + 1] ?? "") && isTableRow(lines[at]);
  const isProse = (line) => line.trim() && !startsTable() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

  function list(first) {
    const made = element(first === undefined ? "ul" : "ol", "");
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && (item[1] === undefined) === (first === undefined); ) {
      const indent = new RegExp(`^ {1,${item[0].length}}`);
      const opening = lines[at++].slice(item[0].length);
      const rest = takeWhile((line) => !line || line.startsWith("  ")).map((line) => line.replace(indent, ""));
      made.append(element("li", "", blocks([opening, ...rest], depth + 1)));
      made.lastChild.value = item[1] ?? 0;
    }
    return made;
  }

  function block(line) {
    let found;
    if ((found = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !each.trimStart().startsWith(found[1]));
      at++;
      return element("pre", "", code.join("\n"));
    }
    if ((found = HEADING.exec(line))) return at++, element(`h${Math.min(found[1].length + 2, 6)}`, "", inline(found[2]));
    if (RULE.test(line)) return at++, element("hr", "");
    if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      return element("blockquote", "", blocks(quoted, depth + 1));
    }
    if ((found = ITEM.exec(line))) return list(found[1]);
    if (startsTable()) {
      at += 2;
      return element("table", "", tableRow("th", line), ...takeWhile(isTableRow).map((each) => tableRow("td", each)));
    }
    return element("p", "", inline(takeWhile(isProse).join("\n")));
  }

  if (depth > DEEPEST) return element("p", "", lines.join("\n"));
  for (takeWhile((line) => !line.trim()); at < lines.length; takeWhile((line) => !line.trim())) made.append(block(lines[at]));
  return made;
}

export const markdown = (text) => element("div", "markdown", blocks(text.split(/\r\n|[\n\r\u2028\u2029]/), 0));
