// The playground's entry point: fits the page to the model, and connects its controls.
import { json } from "./api.js";
import { Conversation } from "./conversation.js";
import { byId, make, quietButton } from "./dom.js";
import { readDraft, setDraft, startDraft } from "./draft.js";
import { scrollToEnd } from "./follow.js";
import { ideasFor, MODES, modesFor } from "./modes.js";
import { clearNotice, Problem, showProblem } from "./notice.js";
import { startScoring } from "./scoring.js";
import { fields, restoreSettings } from "./settings.js";

const MAX_ALTERNATIVES = 5;

const conversations = {};
const current = () => conversations[fields.mode.value];
let info;

async function start() {
  info = await json("info");
  const modes = await modesFor(info.tasks);
  const maxTokens = Math.min(1024, Math.ceil(info.max_total_tokens / 4));
  restoreSettings({ mode: modes[0], max_tokens: maxTokens });
  if (!modes.includes(fields.mode.value)) fields.mode.value = modes[0];
  for (const radio of fields.mode) radio.parentElement.hidden = !modes.includes(radio.value);
  byId("modes").hidden = modes.length === 1;

  const numAlternatives = Math.min(info.max_top_n_tokens, MAX_ALTERNATIVES);
  for (const mode of ["chat", "complete"]) {
    conversations[mode] = new Conversation(mode, numAlternatives, showSendButton);
  }
  if (info.tasks[0] !== "generate") startScoring(info.tasks[0]);
  startDraft(whyNoImages);
  connectControls();
  showMode();
  byId("model").textContent = `${info.model_id} · ${info.model_device_type}`;
  byId("draft").focus();
  await listAdapters();
}

function connectControls() {
  byId("composer").onsubmit = (event) => event.preventDefault();
  byId("send").onclick = ({ detail: numClicks }) => {
    if (numClicks > 1) return; // the second click of a double click would land on Stop
    if (current().isRunning) current().stop();
    else sendDraft();
  };
  byId("draft").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    sendDraft();
  };
  byId("clear").onclick = () => current().clear();
  byId("show-settings").onclick = ({ target }) => {
    const opens = target.ariaExpanded === "false";
    target.ariaExpanded = String(opens);
    if (opens) byId("panel").focus();
  };
  byId("settings").onchange = ({ target }) => {
    if (target.name === "mode") clearNotice();
    if (target.name === "mode" || target.name === "output") showMode();
  };
  fields.adapter.onfocus = listAdapters;
}

function showMode() {
  const mode = fields.mode.value;
  const { title, introduction, placeholder } = MODES[mode];
  for (const id of ["chat", "complete"]) byId(id).hidden = id !== mode;
  for (const part of document.querySelectorAll("[data-modes]")) {
    part.hidden = !part.dataset.modes.split(" ").includes(mode);
  }
  byId("composer").hidden = !current();
  byId("scoring").hidden = Boolean(current());
  byId("attach").hidden = Boolean(whyNoImages());
  byId("draft").placeholder = placeholder ?? "";
  byId("welcome").hidden = false;
  byId("title").textContent = title;
  byId("introduction").textContent = introduction;
  const idea = (text) => quietButton(text, () => send({ text, images: [] }) && byId("draft").focus());
  byId("ideas").replaceChildren(...ideasFor(mode, fields.output.value).map(idea));
  showSendButton();
  scrollToEnd();
}

function showSendButton() {
  byId("send").textContent = current()?.isRunning ? "Stop" : "Send";
}

function whyNoImages() {
  if (!info.supports_images) return "This model cannot see images.";
  return fields.mode.value === "chat" ? "" : "Images can be sent only in Chat mode.";
}

function sendDraft() {
  const draft = readDraft();
  if (draft.images.length && whyNoImages()) return showProblem(new Problem(whyNoImages()));
  if ((draft.text.trim() || draft.images.length) && send(draft)) setDraft({ text: "", images: [] });
}

function send(message) {
  byId("show-settings").ariaExpanded = "false"; // on a phone, the settings cover the answer
  return current().send(message);
}

async function listAdapters() {
  const { data } = await json("v1/models").catch(() => ({ data: [] })); // they are only suggestions
  const adapters = data.filter((model) => model.parent);
  byId("adapters").replaceChildren(...adapters.map(({ id }) => make("option", { value: id })));
}

await start().catch(showProblem);
