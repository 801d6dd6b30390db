// The Markdown that chat models write, as DOM nodes. HTML stays text, and images are links, so nothing is ever fetched.

import { copyButton, el } from "./dom.js";

const MAX_DEPTH = 8;
const HEADING_TAGS = /** @type {const} */ (["h2", "h3"]); // the page's title is the h1
const FENCE = /^( *)(`{3,}|~{3,}) *([^`\s]*)[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const ITEM = /^( *(?:[-*+]|(\d{1,9})[.)]) +)/;
const QUOTE = /^ *> ?/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]#|])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    /\*\*(?<strong>\S.*?)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_][^*\n]*?)(?<!\s)\k<mark>(?![\w*])/,
    /!?\[(?<label>[^[\]\n]+)\]\((?<url>(?:https?:\/\/|mailto:)[^\s()]+(?:\([^\s()]*\))?)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** @param {string} text */
export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

/**
 * @param {string[]} lines
 * @param {number} depth
 * @returns {HTMLElement[]}
 */
function blocks(lines, depth) {
  /** @type {HTMLElement[]} */
  const nodes = [];
  let at = 0;
  /** @param {(line: string) => unknown} test */
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const nests = depth < MAX_DEPTH;
  const atTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  /** @param {string} line */
  const continues = (line) =>
    line.trim() && ![FENCE, HEADING, RULE, ITEM, QUOTE].some((p) => p.test(line)) && !atTable();

  while (takeWhile((line) => !line.trim()) && at < lines.length) {
    const line = lines[at];
    const [fenced, heading, item] = [FENCE, HEADING, ITEM].map((pattern) => pattern.exec(line));
    if (fenced) {
      at++;
      const [, indent, fence, language] = fenced;
      const code = takeWhile((next) => !next.trim().startsWith(fence)).map((next) => outdent(next, indent.length));
      at++;
      nodes.push(codeBlock(code.join("\n"), language));
    } else if (heading) {
      at++;
      nodes.push(el(HEADING_TAGS[heading[1].length - 1] ?? "h4", {}, inline(heading[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(el("hr"));
    } else if (nests && QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(el("blockquote", {}, blocks(quoted, depth + 1)));
    } else if (nests && item) {
      const [, marker, number] = item;
      at++;
      const inside = takeWhile((next) => !next.trim() || next.search(/\S/) >= line.search(/\S/) + 2);
      const content = [line.slice(marker.length), ...inside.map((next) => outdent(next, marker.length))];
      const tag = number ? "ol" : "ul";
      if (nodes.at(-1)?.localName !== tag) nodes.push(el(tag));
      nodes.at(-1)?.append(el("li", { value: number ?? false }, blocks(content, depth + 1)));
    } else if (atTable()) {
      const [head, , ...body] = takeWhile((next) => next.includes("|"));
      nodes.push(
        el(
          "table",
          {},
          tableRow(head, "th"),
          body.map((row) => tableRow(row, "td")),
        ),
      );
    } else {
      at++;
      nodes.push(el("p", {}, inline([line, ...takeWhile(continues)].join("\n"))));
    }
  }
  return nodes;
}

/** @type {(line: string, most: number) => string} */
const outdent = (line, most) => line.slice(Math.min(most, line.length - line.trimStart().length));

/**
 * @param {string} code
 * @param {string} language
 */
function codeBlock(code, language) {
  const caption = el("figcaption", { class: "quiet" }, el("span", {}, language || "code"), copyButton(code));
  return el("figure", {}, caption, el("pre", {}, el("code", {}, code)));
}

/**
 * @param {string} line
 * @param {"th" | "td"} tag
 */
function tableRow(line, tag) {
  const cells = line
    .trim()
    .replace(/^\||\|$/g, "")
    .split(/(?<!\\)\|/);
  return el(
    "tr",
    {},
    cells.map((cell) => el(tag, {}, inline(cell.trim()))),
  );
}

/**
 * @param {string} text
 * @returns {(HTMLElement | string)[]}
 */
function inline(text) {
  const nodes = [];
  let end = 0;
  for (const found of text.matchAll(INLINE)) {
    const { escaped, code, strong, em, label, url } = found.groups ?? {};
    nodes.push(text.slice(end, found.index), escaped);
    if (code) nodes.push(el("code", {}, code));
    if (strong || em) nodes.push(el(strong ? "strong" : "em", {}, inline(strong || em)));
    if (url) nodes.push(el("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }, label));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}
