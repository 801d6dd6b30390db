// The frame around a conversation: the list of chats, the settings and the box to write in.

import { keyDialog, modelNames } from "./api.js";
import { Conversation } from "./conversation.js";
import { byId, el, field, icon, iconButton, isComposing, reporting } from "./dom.js";
import { pressShortcut } from "./duel.js";
import { showFeedback } from "./feedback.js";
import { deleteChat, newChat, saveChat, savedChats } from "./history.js";

/** @import { Chat } from "./history.js" */

/** @type {Conversation} */
let conversation;
let model = "";

/**
 * @template {keyof HTMLElementEventMap} Type
 * @param {string} id
 * @param {Type} type
 * @param {(event: HTMLElementEventMap[Type]) => unknown} action
 */
const on = (id, type, action) => byId(id).addEventListener(type, reporting(action));

/** @param {Chat} chat */
function open(chat) {
  conversation?.close();
  conversation = new Conversation(chat, drawFrame);
  sessionStorage.setItem("tutelage-open", chat.id);
  field("system").value = chat.system;
  showTemperature();
  conversation.draw();
  show("turns");
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  byId("message").focus();
}

/** @param {"turns" | "feedback"} view */
function show(view) {
  byId("turns").hidden = byId("composer").hidden = view !== "turns";
  byId("feedback").hidden = view !== "feedback";
  document.body.classList.remove("menu-open");
  drawFrame();
}

function drawFrame() {
  const { chat, writing } = conversation;
  const chatting = !byId("turns").hidden;
  byId("title").textContent = chatting ? model : "Feedback";
  byId("send").hidden = Boolean(writing);
  byId("stop").hidden = !writing;
  /** @param {Chat} saved */
  const item = (saved) => {
    const current = saved.id === chat.id;
    const remove = () => {
      deleteChat(saved);
      conversation.deleted = current;
      current ? open(newChat(chat)) : drawFrame();
    };
    const title = el(
      "button",
      { class: "open", onclick: () => (current ? show("turns") : open(saved)) },
      saved.turns[0].content.slice(0, 80),
    );
    return el(
      "li",
      { class: current && chatting && "current" },
      title,
      iconButton("bin", "Delete chat", remove, { class: "delete" }),
    );
  };
  byId("history").replaceChildren(...savedChats().map(item));
}

function fitMessage() {
  byId("message").style.height = "auto";
  byId("message").style.height = `${byId("message").scrollHeight}px`;
}

async function send() {
  const text = field("message").value.trim();
  if (!text || conversation.writing) return;
  field("message").value = "";
  fitMessage();
  await conversation.say(text);
  if (!conversation.failure) await nameModel(); // a promotion may have changed it
}

async function nameModel() {
  [model] = await modelNames();
  drawFrame();
}

function showTemperature() {
  field("temperature").valueAsNumber = conversation.chat.temperature ?? 0;
  field("temperature-value").value = String(conversation.chat.temperature ?? "the model's own");
}

/** @param {Partial<Chat>} settings */
function changeSettings(settings) {
  Object.assign(conversation.chat, settings);
  showTemperature();
  saveChat(conversation.chat);
}

on("send", "click", send);
on("stop", "click", () => conversation.writing?.abort());
on("message", "input", fitMessage);
on("message", "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  return send();
});
on("compare", "click", () => (byId("compare").ariaPressed = String(byId("compare").ariaPressed !== "true")));
on("new-chat", "click", () => open(newChat(conversation.chat)));
on("show-feedback", "click", () => {
  show("feedback");
  return showFeedback();
});
on(
  "show-settings",
  "click",
  () => (byId("show-settings").ariaExpanded = String(!byId("settings").toggleAttribute("hidden"))),
);
on("system", "input", () => changeSettings({ system: field("system").value }));
on("temperature", "input", () => changeSettings({ temperature: field("temperature").valueAsNumber }));
on("menu", "click", () => document.body.classList.add("menu-open"));
on("shade", "click", () => document.body.classList.remove("menu-open"));
on("theme", "click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("tutelage-theme", dataset.theme);
});
on("use-key", "click", () => {
  keyDialog.close(field("key").value.trim());
  field("key").value = "";
});
on("key", "keydown", (event) => {
  if (event.key !== "Enter" || isComposing(event)) return;
  event.preventDefault();
  byId("use-key").click();
});
on("key-dialog", "cancel", () => (keyDialog.returnValue = ""));
document.addEventListener("keydown", pressShortcut);

document.documentElement.dataset.theme = localStorage.getItem("tutelage-theme") ?? "";
for (const button of document.querySelectorAll("[data-icon]"))
  button.prepend(icon(button.getAttribute("data-icon") ?? ""));
open(savedChats().find((chat) => chat.id === sessionStorage.getItem("tutelage-open")) ?? newChat());
reporting(nameModel)();
