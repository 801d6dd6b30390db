// Which model a chat talks to, and which one it is compared with.

import { byId, el, field } from "./dom.js";

/** @import { Models } from "./api.js" */
/** @import { Settings } from "./history.js" */

/** After the name of a job's model, this names the model that the job started from. */
export const BEFORE = ":before";

/** @type {(settings: Settings, models: Models) => [string, string]} */
export function comparedModels({ model, against }, { names, compare }) {
  const first = model || (names[0] ?? "");
  return [first, against || compare || first];
}

/**
 * They are hidden while there is nothing to choose.
 * @param {Settings} settings
 * @param {Models} models
 * @param {boolean} comparing
 */
export function drawPickers(settings, models, comparing) {
  const [model, against] = comparedModels(settings, models);
  const names = new Set([...models.names, model, against]); // a chat may name one that has since been replaced
  if (model.startsWith("ft:") && !model.endsWith(BEFORE)) names.add(model + BEFORE);
  /** @param {string} name */
  const option = (name) => el("option", { value: name }, name === model + BEFORE ? "Itself before training" : name);
  for (const [id, value] of Object.entries({ model, against })) {
    byId(id).replaceChildren(...[...names].map(option));
    field(id).value = value;
  }
  byId("pickers").hidden = names.size < 2;
  byId("against-label").hidden = !comparing;
}
