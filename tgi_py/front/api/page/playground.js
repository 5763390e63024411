import { byId, make, send, showModel, textOf } from "./common.js";
import { Speed } from "./speed.js";
import { tokenElement } from "./tokens.js";

const MODES = {
  chat: {
    hint: "Send a message",
    ideas: ["Why is the sky blue?", "Write a haiku about the sea.", "Reverse a string in Python."],
  },
  complete: {
    hint: "Begin a text",
    ideas: ["Once upon a time", "The three primary colours are", "def fibonacci(n):"],
  },
};
const NUMBERS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "seed"];

const settings = byId("settings").elements;
const [input, turns, scroller] = ["prompt", "turns", "scroller"].map(byId);
let history = [];
let running = null; // the AbortController of the answer in progress
let alternatives = 0;

function request(text) {
  const body = { stream: true, stream_options: { include_usage: true } };
  for (const name of NUMBERS) if (settings[name].value) body[name] = Number(settings[name].value);
  body.adapter_id = settings.adapter.value.trim() || null;
  if (settings.mode.value === "complete") {
    return ["v1/completions", { ...body, prompt: text, logprobs: alternatives }];
  }
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  const messages = [...system, ...history, { role: "user", content: text }];
  return ["v1/chat/completions", { ...body, messages, logprobs: true, top_logprobs: alternatives }];
}

async function* chunks(text, signal) {
  const [path, body] = request(text);
  const key = settings.key.value;
  const response = await send("POST", path, { body: JSON.stringify(body), key, signal });
  if (response.status === 401) {
    byId("key").hidden = false;
    settings.key.focus();
    throw new Error("This server needs its API key. Enter it in the settings, and send again.");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  let rest = "";
  for await (const part of textOf(response)) {
    const events = (rest + part).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

/** The text and the score of a chunk's one token, from either route. */
function tokenOf({ delta, text, logprobs }) {
  if (delta) return [delta.content, logprobs.content[0]];
  const top = Object.entries(logprobs.top_logprobs[0]);
  const top_logprobs = top.map(([token, logprob]) => ({ token, logprob }));
  return [text, { token: logprobs.tokens[0], logprob: logprobs.token_logprobs[0], top_logprobs }];
}

function describe({ prompt_tokens, completion_tokens, prompt_tokens_details }, reason) {
  const cached = prompt_tokens_details.cached_tokens;
  return [
    `${prompt_tokens} tokens in${cached ? ` (${cached} cached)` : ""}`,
    `${completion_tokens} out`,
    ...(reason === "length" ? ["cut off at the limit"] : []),
  ].join(" · ");
}

/** Follows the answer down, unless the reader has scrolled up. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function ask(text) {
  const isChat = settings.mode.value === "chat";
  const given = make(isChat ? "div" : "span", { className: isChat ? "user" : "given" }, text);
  const answer = make("div", { className: "answer", ariaBusy: "true" });
  const note = make("p", { className: "note" });
  (isChat ? turns : answer).append(given);
  turns.append(answer, note);
  scroller.scrollTop = scroller.scrollHeight;

  const [speed, conversation] = [new Speed(), history];
  let [content, reason] = ["", null];
  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    for await (const { choices: [choice], usage } of chunks(text, running.signal)) {
      if (usage) following(() => (note.textContent = describe(usage, reason)));
      if (!choice) continue;
      const [piece, score] = tokenOf(choice);
      if (piece) following(() => answer.append(score ? tokenElement(piece, score) : piece));
      speed.addToken();
      content += piece;
      reason = choice.finish_reason;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (!stopped) note.role = "alert";
    if (!stopped && !content) input.value ||= text;
    following(() => (note.textContent = stopped ? "Stopped" : error.message));
  }
  if (isChat && content) {
    conversation.push({ role: "user", content: text }, { role: "assistant", content });
  }
  answer.ariaBusy = running = null;
  byId("send").textContent = "Send";
}

function clear() {
  running?.abort();
  history = [];
  turns.replaceChildren();
  const { hint, ideas } = MODES[settings.mode.value];
  input.placeholder = `${hint} (Shift+Enter for a new line)`;
  byId("system").hidden = settings.mode.value !== "chat";
  const button = (idea) => make("button", { className: "quiet", onclick: () => ask(idea) }, idea);
  byId("ideas").replaceChildren(...ideas.map(button));
}

async function listAdapters() {
  const { data } = await (await send("GET", "v1/models", { key: settings.key.value })).json();
  const adapters = data.filter((model) => model.parent);
  byId("adapters").replaceChildren(...adapters.map(({ id }) => make("option", { value: id })));
}

async function fitToModel() {
  const info = await showModel();
  alternatives = Math.min(info.max_top_n_tokens, 5);
  settings.max_tokens.value = Math.min(256, Math.floor(info.max_total_tokens / 4));
  const body = JSON.stringify({ messages: [{ role: "user", content: "Hi" }] });
  if ((await send("POST", "chat_tokenize", { body })).status === 422) {
    settings.mode[0].disabled = true;
    settings.mode[0].parentElement.title = "This model has no chat template";
    settings.mode.value = "complete";
    clear();
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = input.value;
  if (running) return running.abort();
  input.value = "";
  if (text.trim()) ask(text);
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
};
for (const slider of document.querySelectorAll("[type=range]")) {
  const shown = slider.previousElementSibling;
  slider.oninput = () => (shown.textContent = Number(slider.value).toFixed(2));
  slider.oninput();
}
for (const mode of settings.mode) mode.onchange = clear;
byId("clear").onclick = clear;
settings.adapter.onfocus = settings.key.onchange = listAdapters;

clear();
await Promise.all([fitToModel(), listAdapters()]);
