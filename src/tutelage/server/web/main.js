// The frame around a conversation: the list of chats, the settings and the box to write in.

import { listModels } from "./api.js";
import { Conversation } from "./conversation.js";
import { byId, field, icon, isComposing, keepingFocus, notify, reporting } from "./dom.js";
import { pressShortcut } from "./duel.js";
import { showFeedback } from "./feedback.js";
import { changeSavedAnswers, deleteChat, loadChat, newChat, updateChat, watchOtherTabs } from "./history.js";
import { followJob, leaveJob } from "./job.js";
import { BEFORE, drawPickers } from "./pickers.js";
import { drawChats } from "./sidebar.js";
import { dropFile, showTraining } from "./training.js";
import { Transcript } from "./transcript.js";
import { mapAnswers, withTurn } from "./turns.js";
import { afterDeleting } from "./votes.js";

/** @import { Chat, Settings } from "./history.js" */

const TITLES = { turns: "", feedback: "Feedback", training: "Train a model", job: "Your model" };

/** @type {keyof typeof TITLES} */
let view = "turns";
/** @type {Conversation} */
let conversation;
/** @type {Transcript} */
let transcript;
/** @type {import("./api.js").Models} */
let models = { names: [], served: [], compare: null };
let drawPending = false;

/**
 * @template {keyof HTMLElementEventMap} Type
 * @param {string} id
 * @param {Type} type
 * @param {(event: HTMLElementEventMap[Type]) => unknown} action
 */
const on = (id, type, action) => byId(id).addEventListener(type, reporting(action));

const comparing = () => byId("compare").ariaPressed === "true";

/** @param {Chat} chat */
function open(chat) {
  load(chat);
  show("turns");
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  byId("message").focus();
  return conversation;
}

/**
 * Makes this the current chat, without leaving the menu or the feedback.
 * @param {Chat} chat
 */
function load(chat) {
  conversation?.stop();
  /** @param {boolean} streaming */
  const changed = (streaming) => (streaming ? drawSoon() : draw());
  conversation = new Conversation(chat, { comparing, changed, titled: drawFrame, open });
  transcript = new Transcript(conversation);
  showSettings();
  rememberTab();
  draw();
}

/** @param {keyof typeof TITLES} wanted */
function show(wanted) {
  view = wanted;
  leaveJob();
  for (const name in TITLES) byId(name).hidden = name !== view;
  byId("composer").hidden = byId("show-settings").hidden = view !== "turns";
  document.body.classList.remove("menu-open");
  sessionStorage.setItem("tutelage-view", view);
  drawFrame();
}

function openTraining() {
  keepingFocus(() => show("training"));
  byId("scroller").scrollTop = 0;
  return showTraining(openJob);
}

/** @param {string} id */
function openJob(id) {
  keepingFocus(() => show("job"));
  byId("scroller").scrollTop = 0;
  sessionStorage.setItem("tutelage-job", id);
  return followJob(id, { back: openTraining, compare: openBeforeAndAfter, modelsChanged: loadModels });
}

/** @param {string} model A job's. */
function openBeforeAndAfter(model) {
  byId("compare").ariaPressed = "true";
  open(newChat({ model, against: model + BEFORE }));
}

function draw() {
  transcript.draw();
  keepingFocus(() => {
    byId("send").hidden = Boolean(conversation.writing);
    byId("stop").hidden = !conversation.writing;
  });
}

function drawSoon() {
  if (drawPending) return;
  drawPending = true;
  requestAnimationFrame(() => {
    drawPending = false;
    draw();
  });
}

function drawFrame() {
  const { chat } = conversation;
  byId("title").textContent = TITLES[view] || chat.model || (models.names[0] ?? "");
  drawPickers(chat, models, comparing());
  drawChats({ current: view === "turns" ? chat.id : "", open: openSaved, deleted: chatDeleted });
}

/** @param {string} id */
const openSaved = (id) => (id === conversation.chat.id ? show("turns") : open(loadChat(id) ?? newChat()));

/** @param {string} id */
function chatDeleted(id) {
  if (id === conversation.chat.id) {
    load(newChat(conversation.chat));
    deleteChat(id); // if another tab deleted it, this one may have stored more of an answer before it heard
  }
  drawFrame();
}

/** @param {import("./feedback.js").Entry} entry */
function entryDeleted(entry) {
  const { chat } = conversation;
  changeSavedAnswers((answer) => afterDeleting(entry, answer));
  chat.turns = chat.turns.map((turn) => mapAnswers(turn, (answer) => afterDeleting(entry, answer)));
  draw();
}

/** Stores what a reload would otherwise lose, including the settings of a chat that has no turns yet. */
function rememberTab() {
  const { id, system, temperature, maxTokens, model, against } = conversation.chat;
  const tab = {
    system,
    temperature,
    maxTokens,
    model,
    against,
    message: field("message").value,
    comparing: comparing(),
  };
  sessionStorage.setItem("tutelage-open", id);
  sessionStorage.setItem("tutelage-tab", JSON.stringify(tab));
}

function messageChanged() {
  byId("message").style.height = "auto";
  byId("message").style.height = `${byId("message").scrollHeight}px`;
  rememberTab();
}

async function send() {
  const text = field("message").value.trim();
  if (!text || conversation.writing) return;
  if (conversation.busy) return notify("Another tab is still receiving an answer in this chat.", 4);
  field("message").value = "";
  messageChanged();
  const answered = conversation.say(text);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  await answered;
  if (!conversation.failure) await loadModels(); // a promotion may have changed them
}

async function loadModels() {
  models = await listModels();
  drawFrame();
}

function showSettings() {
  const { system, maxTokens } = conversation.chat;
  field("system").value = system;
  field("max-tokens").value = String(maxTokens ?? "");
  showTemperature();
}

function showTemperature() {
  field("temperature").valueAsNumber = conversation.chat.temperature ?? 0;
  field("temperature-value").value = String(conversation.chat.temperature ?? "the model's own");
}

/** @param {Partial<Settings>} settings */
function changeSettings(settings) {
  Object.assign(conversation.chat, settings);
  updateChat(conversation.chat.id, settings);
  showTemperature();
  rememberTab();
}

on("send", "click", send);
on("stop", "click", () => conversation.stop());
on("message", "input", messageChanged);
on("message", "keydown", (event) => {
  if (isComposing(event)) return;
  if (!field("message").value) pressShortcut(event);
  if (event.key !== "Enter" || event.shiftKey) return;
  event.preventDefault();
  return send();
});
on("compare", "click", () => {
  byId("compare").ariaPressed = String(!comparing());
  rememberTab();
  drawFrame();
});
for (const setting of ["model", "against"]) {
  on(setting, "change", () => {
    changeSettings({ model: field("model").value, [setting]: field(setting).value });
    drawFrame();
  });
}
on("show-training", "click", openTraining);
on("new-chat", "click", () => open(newChat(conversation.chat)));
on("show-feedback", "click", () => {
  keepingFocus(() => show("feedback"));
  return showFeedback(entryDeleted);
});
on(
  "show-settings",
  "click",
  () => (byId("show-settings").ariaExpanded = String(!byId("settings").toggleAttribute("hidden"))),
);
on("system", "input", () => changeSettings({ system: field("system").value }));
on("temperature", "input", () => changeSettings({ temperature: field("temperature").valueAsNumber }));
on("max-tokens", "input", () => {
  const tokens = Math.floor(field("max-tokens").valueAsNumber);
  changeSettings({ maxTokens: tokens > 0 ? tokens : null });
});
on("menu", "click", () => {
  document.body.classList.add("menu-open");
  byId("new-chat").focus();
});
on("shade", "click", () => document.body.classList.remove("menu-open"));
on("side", "keydown", ({ key }) => key === "Escape" && keepingFocus(() => document.body.classList.remove("menu-open")));
on("theme", "click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("tutelage-theme", dataset.theme);
});

// A character that is typed outside any field starts a message. Space still presses buttons, and scrolls.
document.addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
  const inField = target instanceof Element && target.closest("textarea, input, select, dialog");
  if (/^\S$/u.test(key) && !(inField || ctrlKey || metaKey || altKey)) byId("message").focus();
});
// A double click's second click would undo the first, or land on whatever replaced the button, as Stop replaces Send.
document.addEventListener(
  "click",
  (event) =>
    event.detail > 1 && event.target instanceof Element && event.target.closest("button") && event.stopPropagation(),
  { capture: true },
);
// Left to itself, the browser would leave the page to show a file that is dropped beside the drop zone.
for (const type of /** @type {const} */ (["dragover", "drop"])) {
  document.addEventListener(type, (event) => {
    if (view !== "training" || !event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") reporting(dropFile)(event.dataTransfer.files[0]);
  });
}
addEventListener("pagehide", () => conversation.stop());
watchOtherTabs(
  (id, saved) => {
    if (!saved) return chatDeleted(id);
    if (id === conversation.chat.id) {
      Object.assign(conversation.chat, { ...saved, turns: conversation.chat.turns });
      showSettings();
    }
    drawFrame();
  },
  (id, key, turn) => {
    if (id !== conversation.chat.id) return;
    conversation.chat.turns = withTurn(conversation.chat.turns, key, turn);
    drawSoon();
  },
);

document.documentElement.dataset.theme = localStorage.getItem("tutelage-theme") ?? "";
for (const button of document.querySelectorAll("[data-icon]"))
  button.prepend(icon(button.getAttribute("data-icon") ?? ""));
const [lastView, lastJob] = ["tutelage-view", "tutelage-job"].map((key) => sessionStorage.getItem(key));
const tab = JSON.parse(sessionStorage.getItem("tutelage-tab") ?? "{}");
field("message").value = tab.message ?? "";
byId("compare").ariaPressed = String(Boolean(tab.comparing));
open(loadChat(sessionStorage.getItem("tutelage-open") ?? "") ?? newChat(tab));
messageChanged();
if (lastView === "training") reporting(openTraining)();
if (lastView === "job" && lastJob) reporting(openJob)(lastJob);
reporting(async () => {
  await loadModels();
  const hasModel = (lastView ? models.names : models.served).length > 0; // a reload stays in a chat with a job's model
  if (!hasModel && view === "turns" && !conversation.chat.turns.length) await openTraining();
})();
