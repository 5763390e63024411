// A turn as plain data: what was sent, and the reply. Requests and the view are both made from it.

/**
 * `sent` is a user's message, {text, images}, or the results of the last turn's calls, {results}.
 * `options` are the other fields of the request.
 */
export function newTurn(sent, system, options) {
  const reply = { content: "", reasoning: "", calls: [], tokens: [], finish: null, usage: null };
  return { sent, system, options, reply };
}

/** The path and the body of the request for the last of `turns`. */
export function requestFor(mode, turns) {
  const { sent, system, options } = turns.at(-1);
  if (mode === "complete") return ["v1/completions", { prompt: sent.text, ...options }];
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.slice(0, -1).flatMap((turn) => [...sentMessages(turn.sent), replyMessage(turn.reply)]),
    ...sentMessages(sent),
  ];
  // In TGI's mode, reasoning stays in `content` unless it is asked for.
  return ["v1/chat/completions", { messages, ...options, include_reasoning: true }];
}

function sentMessages({ text, images, results }) {
  if (results) return results.map(({ id, text }) => ({ role: "tool", tool_call_id: id, content: text }));
  if (!images.length) return [{ role: "user", content: text }];
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return [{ role: "user", content: text ? [...parts, { type: "text", text }] : parts }];
}

function replyMessage({ content, reasoning, calls }) {
  const message = { role: "assistant", content, reasoning_content: reasoning || undefined };
  if (!calls.length) return message;
  const tool_calls = calls.map(({ id, name, arguments: given }) => {
    return { id, type: "function", function: { name, arguments: given } };
  });
  return { ...message, tool_calls };
}

/** Adds a chunk from either route to the reply. */
export function addChunk(reply, { choices: [choice], usage }) {
  reply.usage = usage ?? reply.usage;
  if (!choice) return;
  const { delta, text, logprobs } = choice;
  reply.finish = choice.finish_reason;
  reply.content += delta?.content ?? text ?? "";
  reply.reasoning += delta?.reasoning_content ?? "";
  for (const { index, id, function: part } of delta?.tool_calls ?? []) {
    reply.calls[index] ??= { id, name: part.name, arguments: "" };
    reply.calls[index].arguments += part.arguments ?? "";
  }
  if (delta) reply.tokens.push(...(logprobs?.content ?? []).map(chatToken));
  else if (text || reply.finish !== "stop") reply.tokens.push(completionToken(logprobs));
}

/** Drops the calls that were cut short, which no later request could carry. */
export function dropUnfinishedCalls(reply) {
  reply.calls = reply.calls.filter((call) => {
    try {
      return JSON.parse(call.arguments);
    } catch {
      return false;
    }
  });
}

// A token is {bytes, logprob, others}, and each of `others` is {bytes, logprob}.
// Bytes are kept because a token may be only part of a character.

function chatToken({ bytes, logprob, top_logprobs }) {
  const others = top_logprobs.filter((other) => String(other.bytes) !== String(bytes));
  return { bytes, logprob, others: others.map(({ bytes, logprob }) => ({ bytes, logprob })) };
}

function completionToken({ tokens: [name], token_logprobs: [logprob], top_logprobs: [top] }) {
  const others = Object.entries(top).filter(([other]) => other !== name);
  const named = ([name, logprob]) => ({ bytes: bytesOf(name), logprob });
  return { ...named([name, logprob]), others: others.map(named) };
}

/** `/v1/completions` writes part of a character as, for example, `bytes:\xe7\x8c`. */
function bytesOf(name) {
  if (!name.startsWith("bytes:\\x")) return [...new TextEncoder().encode(name)];
  return name.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
}
