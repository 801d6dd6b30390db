// A job's loss by step.

import { el } from "./dom.js";

/** @import { Step } from "./jobs.js" */

const MAX_POINTS = 120; // a longer curve is drawn as the means of adjacent points

/** @param {Step[]} steps At least one. */
export function curveView(steps) {
  /** @param {"train_loss" | "valid_loss"} key */
  const points = (key) => steps.flatMap((each) => (typeof each[key] === "number" ? [[each.step, each[key]]] : []));
  const [train, valid] = [averaged(points("train_loss")), points("valid_loss")];
  const [width, height] = [steps[0].total_steps, Math.max(0.01, ...[...train, ...valid].map(([, loss]) => loss))];
  /** @param {number[]} point */
  const place = ([step, loss]) => `${step / width} ${1 - loss / height}`;
  /** @param {number[][]} line */
  const joined = (line) => line.map((point, index) => `${index ? "L" : "M"}${place(point)}`).join("");
  const latest = train.at(-1)?.[1].toFixed(2) ?? "not known";
  const frame = { viewBox: "0 0 1 1", preserveAspectRatio: "none" };
  const chart = svg("svg", { ...frame, role: "img", "aria-label": `The loss by step. The latest is ${latest}.` });
  chart.append(
    svg("path", { class: "train", d: joined(train) }),
    svg("path", { class: "valid", d: joined(valid) }),
    svg("path", { class: "valid dots", d: valid.map((point) => `M${place(point)}h0`).join("") }),
  );
  /** @param {string[]} labels */
  const axis = (...labels) => el("div", { class: "axis quiet" }, ...labels.map((label) => el("span", {}, label)));
  const caption = [
    "Loss, where lower is better:",
    el("span", { class: "train" }, "━ training rows"),
    valid.length > 0 && el("span", { class: "valid" }, "● held-out rows"),
  ];
  const [y, x] = [axis(height.toFixed(1), "0"), axis("0", `step ${width}`)];
  return el("figure", { class: "curve" }, y, chart, x, el("figcaption", { class: "quiet" }, caption));
}

/** @param {number[][]} points */
function averaged(points) {
  const size = Math.ceil(points.length / MAX_POINTS);
  const runs = [...Map.groupBy(points, (_, index) => Math.floor(index / size)).values()];
  return runs.map((run) => [0, 1].map((axis) => run.reduce((sum, point) => sum + point[axis], 0) / run.length));
}

/** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
