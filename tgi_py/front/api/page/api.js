// Calls the server, and turns each failure into a sentence.
// Paths are relative, so the page also works under a proxy's prefix.
import { Problem } from "./notice.js";
import { fields } from "./settings.js";

const UNREACHABLE = "The server did not answer. Check that it is running, then try again.";
const BROKEN = "The connection broke before the answer ended. Check that the server is running.";
const NO_KEY = "This server needs its API key. Enter it in the settings, then try again.";
const WRONG_KEY = "The server refused this API key. Correct it in the settings, then try again.";
const SHORTEN = "Shorten it, or clear the conversation.";
const NO_ROOM = /context length is (\d+) .* has (\d+), .* asks for/;
const TOO_LONG = /context length is .* at most (\d+)/;
const TEXT_TOO_LONG = /^`([\w.]+)(?:\[(\d+)\])?` must have at most (\d+) tokens/;

export const apiKey = () => fields.key.value.trim();

/** A request's JSON. Its `seed` is a string of digits, since a JavaScript number would round it. */
export function encode({ seed, ...rest }) {
  const json = JSON.stringify(rest);
  return seed ? `${json.slice(0, -1)},"seed":${seed}}` : json;
}

export async function json(path, body) {
  const response = await request(path, body);
  return response.json().catch(() => Promise.reject(new Problem(BROKEN)));
}

/** Yields the chunks of a streamed reply. Once `signal` is aborted, it throws a `Problem`. */
export async function* stream(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done || signal.aborted) throw new Problem(BROKEN);
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Problem(`The answer failed: ${chunk.error.message}`);
      yield chunk;
    }
  }
}

/** A GET, or with a body a POST. */
async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // `fetch` throws on other characters. Such a key is left out, and the server then refuses it.
  if (/^[ -~]+$/.test(apiKey())) headers.Authorization = `Bearer ${apiKey()}`;
  const options = body ? { method: "POST", body: encode(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch(() => null);
  if (!response) throw new Problem(UNREACHABLE);
  if (!response.ok) throw Object.assign(await explain(response), { status: response.status });
  return response;
}

async function explain(response) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  if (status === 401) return new Problem(apiKey() ? WRONG_KEY : NO_KEY, "key");
  if (status === 413) return new Problem(`This is more than the server accepts. ${SHORTEN}`);
  if (typeof error !== "string") {
    return new Problem(
      `A proxy answered in place of the server (HTTP ${status}). ` +
        "The server may be starting or stopped: wait, then try again.",
    );
  }
  if (status === 429) return new Problem("The server is busy. Wait a moment, then try again.");
  if (status === 503) return new Problem("The server is not ready. Wait a moment, then try again.");
  const reason = error.replace("Input validation error: ", "");
  const advice = explainLength(reason) ?? explainTextLength(reason);
  return new Problem(advice ?? `The server refused this: ${reason}`);
}

/** Advice in place of a length error. */
function explainLength(reason) {
  const [, total, given] = reason.match(NO_ROOM) ?? [];
  if (Number(given) < Number(total)) {
    return (
      `This leaves room for only ${total - given} tokens of an answer. ` +
      "Lower Max tokens in the settings, or shorten the text."
    );
  }
  const limit = reason.match(TOO_LONG)?.[1];
  return limit && `This is too long for the model, which reads up to ${limit} tokens. ${SHORTEN}`;
}

/** The same for a model that scores texts. A reranker reads each of its `texts` with the query. */
function explainTextLength(reason) {
  const [, field, index, limit] = reason.match(TEXT_TOO_LONG) ?? [];
  const text = index ? `Text ${Number(index) + 1}` : "The query";
  const subject = field === "texts" ? `${text}, with the query,` : text;
  return limit && `${subject} is too long for the model, which reads up to ${limit} tokens. Shorten it.`;
}
